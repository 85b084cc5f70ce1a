"""The keys of a model's state dict, as an export names them."""

ADAPTER_KEYS = "base_model.model."  # how those of a PEFT model and of its saved adapter begin
_COMPILED = "_orig_mod"  # the name of the module inside what torch.compile returns


def without_compile(key: str) -> str:
    """A script may have compiled any layer on its own."""
    return ".".join(part for part in key.split(".") if part != _COMPILED)
