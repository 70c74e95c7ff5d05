"""The format's versions. An export states the lowest that can hold it, so older releases read all that they can."""

VERSION_KEY = "sksa_format_version"
PLAIN_VERSION = 1
EXPERTS_AND_INT8_VERSION = 2
BACKBONE_OPTIONS_VERSION = SHARED_ROUTES_VERSION = CARRIED_TENSORS_VERSION = 3
FORMAT_VERSION = 3  # the newest that this release reads
