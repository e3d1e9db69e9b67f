"""`glmpatch status`: the patches as set here, and as each rank of a running server has them."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import glmpatch
from glmpatch.errors import GlmpatchError, printable
from glmpatch.patches import PATCHES
from glmpatch.patching.checks import IncompatibleVllmError, check_patches, installed_vllm_version
from glmpatch.patching.receipt_reports import Receipt, writer_of
from glmpatch.patching.settings import selected
from glmpatch.serving.at_work import at_work
from glmpatch.serving.registry import Dropped, Node, running_nodes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--port", type=int, help="only the server on this port")


def run(args: argparse.Namespace) -> int:
    """Exit code 1 if this vLLM cannot be patched, or a server fell short or dropped a patch."""
    nodes = [node for node in running_nodes() if args.port in (None, node.port)]
    if args.port is not None and not nodes:
        raise GlmpatchError(f"no launcher of this user serves port {args.port}")
    error = _vllm_error()
    patches = {
        name: {
            "state": "off" if entry["state"] == "off" else "failed" if error else "on",
            "reason": entry["reason"],
            "remove_when": entry["remove_when"],
            "targets": list(entry["targets"]),
        }
        for name, entry in glmpatch.status().items()
    }
    servers = [_describe(node) for node in nodes]
    report = {
        "version": 1,
        "vllm": installed_vllm_version(),
        "error": error,
        "patches": patches,
        "servers": servers,
    }
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return 1 if error or any(each["problems"] or each["dropped"] for each in servers) else 0


def receipt_lines(receipts: Sequence[Receipt]) -> list[str]:
    """A line for each patch, and more only where the ranks differ."""
    lines = []
    for name in receipts[0]["patches"] if receipts else ():
        writers: dict[str, list[str]] = {}
        for receipt in receipts:
            outcome = _outcome(receipt["patches"].get(name, {"state": "unknown"}))
            writers.setdefault(outcome, []).append(writer_of(receipt))
        lines += [f"{name} [{', '.join(who)}]: {outcome}" for outcome, who in writers.items()]
    return lines


def _outcome(entry: dict[str, Any]) -> str:
    if entry["state"] != "applied":
        return entry["state"]
    parts = ["applied"]
    if "called" not in entry["targets"].values():
        parts.append("not reached")
    parts += [f"chose {detail}" for detail in entry["chosen"]]
    parts += [f"declined: {reason}" for reason in entry["declined"]]
    if launches := entry["launches"]:
        parts.append("launched " + ", ".join(f"{name} x{n}" for name, n in launches.items()))
    return "; ".join(parts)


def _vllm_error() -> str | None:
    try:
        if patches := selected(PATCHES):
            check_patches(patches)
    except IncompatibleVllmError as error:
        return str(error)
    return None


def _describe(node: Node) -> dict[str, Any]:
    ready, receipts = node.is_ready(), node.receipts()
    return {
        "pid": node.pid,
        "port": node.port,
        "ready": ready,
        "problems": node.problems() if ready else [],
        "fallback": node.fallback(),
        "dropped": [each._asdict() for each in node.dropped()],
        "phases": node.phases,
        "at_work": at_work(receipts).as_json(),
        "receipts": receipts,
    }


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [report["error"] or f"vLLM {report['vllm'] or 'is not installed'}"]
    for name, entry in report["patches"].items():
        lines += ["", f"{name}: {entry['state']}", f"  {entry['reason']}"]
        lines += [f"    {target}" for target in entry["targets"]]
    for server in report["servers"]:
        what = f"Server on port {server['port']}" if server["port"] else "Headless node"
        state = "ready" if server["ready"] else "starting"
        work = at_work(server["receipts"])
        lines += ["", f"{what} (pid {server['pid']}): {state}; {work.summary()}"]
        lines += [f"  {printable(Dropped(**each), 1500)}" for each in server["dropped"]]
        if server["receipts"]:
            lines += [f"  {line}" for line in (*work.lines(), *server["problems"], "By process:")]
            lines += [f"    {line}" for line in receipt_lines(server["receipts"])]
        else:
            lines += [f"  {line}" for line in server["problems"]]
    return lines if report["servers"] else [*lines, "", "No server is running."]
