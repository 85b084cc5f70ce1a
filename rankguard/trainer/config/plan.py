"""What a job was asked to do, and what rank 0 has made of that."""

import json
from dataclasses import dataclass, field
from typing import Any

from rankguard.trainer.config.schema import Config
from rankguard.trainer.errors import ConfigError

STARTS = ("restart", "init_model", "finetune")


@dataclass(frozen=True)
class Request:
    """The options of `rankguard train`, apart from the launcher's."""

    restart: str | None = None
    init_model: str | None = None
    finetune: str | None = None
    model_branch: str = ""
    use_pretrain_script: bool = False
    output: str = "out.json"
    skip_neighbor_stat: bool = False

    def __post_init__(self) -> None:
        given = [flag(name) for name in STARTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ConfigError(f"{' and '.join(given)} exclude each other")
        if self.model_branch and self.finetune is None:
            raise ConfigError("--model-branch needs --finetune")
        if self.use_pretrain_script and not given:
            raise ConfigError("--use-pretrain-script needs --finetune, --init-model or --restart")
        for name in (*STARTS, "output"):
            if getattr(self, name) == "":
                raise ConfigError(f"{flag(name)} is empty")

    @property
    def start(self) -> str | None:
        """The option that names a checkpoint."""
        return next((name for name in STARTS if getattr(self, name) is not None), None)


@dataclass(frozen=True)
class Plan:
    """It is protected state, since by the time of a fault the config may be edited and the checkpoint deleted."""

    config: Config  # the effective one
    request: Request
    probabilities: dict[str, float] = field(default_factory=dict)
    pre_pass: dict[str, Any] | None = None  # what the hook returned, by task
    first_step: int = 0  # steps done before this launch
    has_pending_work: bool = False  # whether that step's display, validation and save may have yet to be done
    run_id: str = ""  # tells this run's checkpoints from another's, through all its restarts
    config_digest: str = ""  # a digest of the config as it was given

    @property
    def seed(self) -> int:
        return self.config.training.seed or 0

    def to_json(self) -> str:
        """A job's checkpoints hold this text, so its keys stay as they are when a field gets another name."""
        request = self.request
        stored = {
            "config": self.config.model_dump(),
            "request": {
                "restart": request.restart,
                "init_model": request.init_model,
                "finetune": request.finetune,
                "model_branch": request.model_branch,
                "use_pretrain_script": request.use_pretrain_script,
                "output": request.output,
                "skip_neighbor_stat": request.skip_neighbor_stat,
            },
            "probabilities": self.probabilities,
            "pre_pass": self.pre_pass,
            "first_step": self.first_step,
            "unsettled": self.has_pending_work,
            "run": self.run_id,
            "origin": self.config_digest,
        }
        return json.dumps(stored)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        stored = json.loads(text)
        request = stored["request"]
        return cls(
            config=Config.model_validate(stored["config"]),
            request=Request(
                restart=request["restart"],
                init_model=request["init_model"],
                finetune=request["finetune"],
                model_branch=request["model_branch"],
                use_pretrain_script=request["use_pretrain_script"],
                output=request["output"],
                skip_neighbor_stat=request["skip_neighbor_stat"],
            ),
            probabilities=stored["probabilities"],
            pre_pass=stored["pre_pass"],
            first_step=stored["first_step"],
            has_pending_work=stored["unsettled"],
            run_id=stored["run"],
            config_digest=stored["origin"],
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
