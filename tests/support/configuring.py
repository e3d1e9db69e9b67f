"""A server's configuration, as the launcher resolves it."""

from glmpatch.envs import Env
from glmpatch.serving.arguments import ServeArgs
from glmpatch.serving.config import resolve


def resolved(model, words=(), gpus=(), **variables):
    """`words` may be one string. The variables are this process's, with PORT, and those given."""
    env = Env.read().updated({"PORT": "8000", "MODEL_PATH": str(model)} | variables)
    return resolve(ServeArgs.parse(words.split() if isinstance(words, str) else words, env), gpus)


def value(config, flag):
    """The word after that flag in the command, or None if it is not there."""
    argv = config.argv()
    return argv[argv.index(flag) + 1] if flag in argv else None
