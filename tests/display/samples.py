"""What the tests of the display show, and ways to read what it drew."""

import html.parser
import re

from raycluster_sdk import (
    Action,
    ActionKind,
    Change,
    ClusterConfig,
    NodeCondition,
    NodeStatus,
    Plan,
    Step,
    events,
)


def config(workers=1, name="demo", **keys):
    return ClusterConfig.from_dict(
        {"cluster_name": name, "provider": {"type": "fake"}, "min_workers": workers, **keys}
    )


def action(kind, node, *reasons, steps=()):
    changes = tuple(Change(*each) for each in reasons)
    return Action(ActionKind(kind), node, changes, steps=tuple(map(Step, steps)))


def node(name, state="ready", role="worker", **facts):
    return NodeStatus(name, role, NodeCondition(state), **facts)


def workers(count):
    return [f"worker-{index}" for index in range(count)]


def started(*nodes, cluster="demo"):
    actions = tuple(action("create", name, steps=("pull", "start")) for name in nodes)
    return events.ApplyStarted(cluster, "head", Plan(cluster=cluster, actions=actions))


def untimed(text):
    return re.sub(r" *\d+\.\d s", " T", text)


class Page(html.parser.HTMLParser):
    """`rows` and `text` hold all of it, and `unfolded` what shows before any click."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.rows, self.text, self.unfolded, self._open = [], [], "", "", []
        self.feed(markup)
        self.close()
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open.append(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data
        if self._open.count("details") == self._open.count("summary"):
            self.unfolded += data
        if {"td", "th"} & set(self._open):
            self.rows[-1][-1] += data
