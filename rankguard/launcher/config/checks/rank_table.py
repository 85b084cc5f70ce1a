"""Checks an Ascend rank table against the job's counts."""

from pathlib import Path

from rankguard.common.files import read_file
from rankguard.launcher.config.json_input import MAX_JSON_BYTES, json_object
from rankguard.launcher.config.options import Layout


def check_rank_table(path: Path, layout: Layout) -> None:
    """Raises ValueError with what is wrong."""
    table = json_object(read_file(path, MAX_JSON_BYTES))
    try:
        servers = [[int(device["rank_id"]) for device in server["device"]] for server in table["server_list"]]
        declared = int(table.get("server_count", len(servers)))
    except KeyError as key:
        raise ValueError(f"is not a rank table: the key {key} is missing") from None
    except (TypeError, ValueError, OverflowError):
        raise ValueError("is not a rank table: server_list must list servers, whose devices have a rank_id") from None
    ranks = sorted(rank for server in servers for rank in server)
    if declared != len(servers):
        raise ValueError(f"has a server_count of {declared}, but lists {len(servers)}")
    if len(ranks) != layout.world_size:
        raise ValueError(f"lists {len(ranks)} ranks, but the job has {layout.world_size} (--worker_num)")
    if absent := set(range(len(ranks))).difference(ranks):
        raise ValueError(f"has no rank_id {min(absent)}; they must count from 0, each once")
    if not layout.is_dry_run and layout.local_size not in map(len, servers):
        raise ValueError(f"has no server with {layout.local_size} devices, as this host has (--local_worker_num)")
