"""Prints the accelerators' type, their count and their PCI addresses as JSON, for the launcher."""

import json
from typing import Any

import torch


def _pci_address(index: int) -> str:
    device: Any = torch.cuda.get_device_properties(index)
    return f"{device.pci_domain_id:04x}:{device.pci_bus_id:02x}:{device.pci_device_id:02x}.0"


if __name__ == "__main__":
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else ""
    count = torch.accelerator.device_count() if accelerator else 0
    print(json.dumps([kind, count, [_pci_address(index) for index in range(count) if kind == "cuda"]]))
