from fusewright.models.layers import *  # noqa: F403
