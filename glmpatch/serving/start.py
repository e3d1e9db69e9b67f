"""What follows a dry run: claims the port, registers, prepares, and tries until a server is up."""

import shutil
import sys

from glmpatch import envs
from glmpatch.errors import GlmpatchError
from glmpatch.host.exits import say
from glmpatch.serving import preflight, registry
from glmpatch.serving.attempt import Attempt
from glmpatch.serving.budget import Budget
from glmpatch.serving.config import ServeConfig
from glmpatch.serving.supervisor import StartError, exit_on_signals, supervise

_STOP_GRACE_S = 25


def start(config: ServeConfig, fallback: str | None) -> int:
    """Returns the server's exit code. `fallback` says why it is stock from the outset."""
    config.model.require_folder()
    ranks, address = config.ranks, config.address
    writers = [*(["engine"] if address else []), *(f"rank {rank}" for rank in ranks)]
    exit_on_signals()
    with preflight.claimed(address):
        preflight.check_gpus(len(ranks), len(config.gpus))
        with registry.registered(
            port=address[1] if address else None,
            cluster=config.cluster,
            writers=writers if config.args.is_checked else [],
            patches=config.patches,
            host=address[0] if address else None,
            tls=bool(config.args.ssl_certfile),
        ) as own:
            if fallback:
                own.node.given_up = [registry.Dropped(None, "version", fallback)]
            return _serve(config, own)


def vllm_program() -> list[str]:
    found = shutil.which("vllm")
    return [found] if found else [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]


def _serve(config: ServeConfig, own: registry.Registration) -> int:
    # Imported late, so that a dry run and the quick checks do not wait for them.
    from glmpatch.serving.planning import served_plan
    from glmpatch.serving.recovery import Recovery

    budget = Budget(config.env.start_s)
    if config.args.is_checked:
        _ask_the_doctor(config)
    recovery = Recovery(config) if config.patches and config.may_fall_back else None
    if recovery and recovery.dropped:
        config = recovery.config()
    own.enter(registry.TUNING)
    with served_plan(config, budget.tuning_s) as plan:
        while True:
            if recovery:
                own.describe(config.patches, recovery.dropped)
            may_retry = recovery and not recovery.is_last_try
            on_ready = recovery.remember if recovery else lambda: None
            attempt = Attempt(config, own, budget if may_retry else None, on_ready)
            try:
                return _run(config, attempt, own.node.name, plan)
            except StartError as error:
                say(f"the server did not come up: {error}")
                if not (recovery and may_retry and recovery.is_worth_a_try(error.failure)):
                    return 1 if error.exit_code is None else error.exit_code
                recovery.drop(error.failure, has_time_for_two=budget.fits(2, attempt.watch))
            own.forget_try()
            config = recovery.config()
            share = config.args.gpu_memory_utilization or 1
            preflight.wait_until_free(config.address, config.gpus, share)


def _ask_the_doctor(config: ServeConfig) -> None:
    """Only its findings stop a start. That it cannot examine a node says nothing of the server."""
    from glmpatch.serving.doctor import check_config

    try:
        check_config(config)
    except GlmpatchError:
        raise
    except Exception as error:
        say(f"warning: the doctor could not finish: {error!r}")


def _run(config: ServeConfig, attempt: Attempt, channel: str, plan: str | None) -> int:
    environment = config.environ() | {envs.RECEIPTS: channel}
    if plan and config.patches:
        environment[envs.PLAN] = plan
    grace_s = _STOP_GRACE_S + config.args.shutdown_timeout
    with config.command() as argv:
        return supervise([*vllm_program(), *argv[1:]], environment, attempt, grace_s=grace_s)
