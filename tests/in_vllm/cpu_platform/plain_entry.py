"""With this folder on the path, vLLM's wheel for CUDA runs its whole engine on a CPU, on none of its compiled code."""


def platform():
    return "plain_platform.Platform"
