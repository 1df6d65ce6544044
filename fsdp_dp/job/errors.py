"""The error that the command line shows as one sentence, with no traceback."""


class JobError(Exception):
    """The config, a file or the environment keeps the job from running."""
