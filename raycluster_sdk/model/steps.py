"""The steps that actions are made of."""

from __future__ import annotations

import enum


class Step(enum.StrEnum):
    """One thing that is done to a node. Every step is safe to repeat."""

    EVICT = "evict"  # stop the foreign Ray or container that is in the way
    INITIALIZE = "initialize"  # one of the initialization commands
    PULL = "pull"  # make sure that the engine has the image
    BUILD = "build"  # make sure that the node has the Python environment, beside the one in use
    DRAIN = "drain"  # ask Ray to place no more work on the node
    PRE_STOP = "pre_stop"  # one of the hooks
    STOP = "stop"  # end the Ray processes that we started
    CONTAINER = "container"  # discard the container, and make the wanted one if any
    RESUME = "resume"  # start the stopped container
    FILES = "files"  # make the mounts match
    SWITCH = "switch"  # make the built Python environment the one in use
    SETUP = "setup"  # one of the setup commands
    COPY_FROM_HEAD = "copy_from_head"  # fetch `cluster_synced_files`, as part of a start
    START = "start"  # one of the start commands, or the generated one if there is none
    POST_START = "post_start"  # one of the hooks
    ON_READY = "on_ready"  # one of the hooks
    REMOVE = "remove"  # delete all that the node has of the cluster, its record last
    TRIAL = "trial"  # files and setup commands, in a throwaway container of the wanted image
    HEALTH_CHECK = "health_check"  # one of the hooks, on the head
    REFRESH = "refresh"  # record the stat data of `touched` mounts; a cache, so in no plan
    RESOLVE = "resolve"  # pin a Python environment's packages; it changes nothing, so in no plan
    # Only for nodes whose state has a `lease`.
    RELEASE = "release"  # give the machine back, or withdraw the request for one
    ACQUIRE = "acquire"  # ask for a machine


# Steps that run a list of the user's commands, and the setting that holds the list.
COMMAND_SETTINGS = {
    Step.INITIALIZE: "initialization_commands",
    Step.SETUP: "setup_commands",
    Step.POST_START: "post_start",
    Step.ON_READY: "on_ready",
    Step.PRE_STOP: "pre_stop",
}

# Steps that a record lists until they succeed. The need for the others shows in live facts.
RECORDED = frozenset(
    {
        Step.RELEASE,
        Step.INITIALIZE,
        Step.CONTAINER,
        Step.FILES,
        Step.SETUP,
        Step.START,
        Step.POST_START,
        Step.ON_READY,
    }
)
