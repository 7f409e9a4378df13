"""What must hold at every step, judged from the hosts as they are and not as a caller sees them."""

import collections
import math

from raycluster_sdk.concurrency import now

ONE_HEAD = "at most one head"
ONE_HOLDER = "at most one lock holder"
ONE_CLAIM = "no host claimed twice"
CONSENT = "no work ended without consent"
STAYS_DOWN = "down stays down"
CONVERGES = "convergence"
# These go ahead without the head.
_HEADLESS = ("down", "forget")
# A job that comes once a cluster has begun to end itself is too late.
_ENDING_S = 5


class Rules:
    def __init__(self, site):
        self._site = site
        # The first breach of each rule.
        self.broken = {}
        # The user has said that a head was gone, or two callers had no host in common.
        self.may_have_two_heads = False
        # Hosts on which a cluster's files stay, since another has taken them.
        self.taken_over = set()
        # When each job began, by its id.
        self.jobs = {}
        # By cluster: the tenures that have changed anything, in order, with their steps.
        self._changes = collections.defaultdict(list)
        # By cluster: the hosts that a `down` has stopped since the last `up`, and when.
        self._stopped = collections.defaultdict(dict)
        # By cluster and host: the tenure that chose the host for a head, and when Ray started.
        self._founders, self._started = {}, {}

    def breach(self, rule, what):
        self._site.log(f"BROKEN, {rule}: {what}")
        self.broken.setdefault(rule, what)

    def before_change(self, caller, host, step, spec):
        """A step is about to take effect on a host."""
        tenure, cluster = caller.tenure, spec.cluster
        self._site.log(f"  {tenure}: {step} {spec.name} on {host.name}")
        self._one_holder(tenure, cluster, step)
        tenure.changed.add(host.name)
        if tenure.operation == "up":
            self._stopped[cluster].clear()
        if step in ("stop", "remove"):
            self._consent(tenure, host, host.node(spec))
            if tenure.operation == "down" and step == "stop":
                self._stopped[cluster].setdefault(host.name, now())
        if step == "start":
            self._stays_down(tenure, cluster, host)
            self._own_claim(tenure, cluster, host)
            self._started[cluster, host.name] = now()
            if spec.is_head:
                if self._site.kind == "listed":
                    self._founders[cluster, host.name] = tenure
                self._one_head(tenure, cluster, host)

    def before_procedure(self, host, node, procedure):
        """A node's supervisor is about to do something."""
        who, cluster = f"the supervisor on {host.name}", node.cluster
        self._site.log(f"  {who}: {procedure}")
        if procedure in ("stop", "finish") and node.head:
            for name, job in node.ray.submitted.items():
                if not job.info.status.is_terminal and self.jobs[name] < now() - _ENDING_S:
                    self.breach(CONSENT, f"{who} stops the head under {name}")
        if procedure != "start":
            return
        self._own_claim(who, cluster, host)
        if host.name in self._stopped[cluster]:
            self.breach(STAYS_DOWN, f"{who} starts what a down has stopped")
        self._started[cluster, host.name] = now()
        if node.record.shown("role") == "head":
            self._one_head(who, cluster, host)

    def after_procedure(self, host, node, before):
        if before and before != host.claim and before[1].cluster != node.cluster:
            self.breach(ONE_CLAIM, f"the supervisor on {host.name} removed another's claim")

    def after_noting(self, caller):
        """An `up` that has nothing to start still says that the cluster is to run."""
        if caller.tenure.operation == "up":
            self._stopped[caller.config.cluster_name].clear()

    def after_claiming(self, caller, host, before):
        """A pool's call to a host has returned. `before` is the claim that the host had."""
        old, new = (each and each[1] for each in (before, host.claim))
        if (old and (old.cluster, old.node)) == (new and (new.cluster, new.node)):
            return
        tenure = caller.tenure
        self._site.log(f"  {tenure}: {host.name} is now {new and f'{new.node} of {new.cluster}'}")
        if new and new.node == "head":
            self._founders[new.cluster, host.name] = tenure
        if tenure.operation == "up":
            self._stopped[caller.config.cluster_name].clear()
        if old and old.cluster != caller.config.cluster_name:
            self.taken_over.add(host)
            for there, _ in self._site.heads(old.cluster):
                if self._started[old.cluster, there.name] < tenure.began:
                    self.breach(ONE_CLAIM, f"{tenure} took {host.name} from a running cluster")

    def _one_head(self, who, cluster, host):
        ours = self._founders[cluster, host.name]
        for there, node in self._site.nodes(cluster):
            # A head that has died is started again by its own callers.
            is_dead = there is not host and node.record and node.record.shown("role") == "head"
            if not (theirs := (node.head or is_dead) and self._founders.get((cluster, there.name))):
                continue
            # Callers with different lists can only learn of each other through a common host.
            common = ours.steady & theirs.steady
            if self._site.kind == "listed":
                # An idle host is told nothing.
                common &= min(ours, theirs, key=lambda each: each.began).changed
            strangers = ours.caller.hosts != theirs.caller.hosts and not common
            self.may_have_two_heads |= strangers
            if node.head and not self.may_have_two_heads:
                self.breach(ONE_HEAD, f"{who} starts one on {host.name} beside {there.name}")

    def _one_holder(self, tenure, cluster, step):
        """No tenure changes anything between two changes of another."""
        changes = self._changes[cluster]
        mine = [index for index, (each, _) in enumerate(changes) if each is tenure]
        for other, its_step in changes[mine[-1] + 1 :] if mine else ():
            # A change to records alone locks only a listed head, which a `down` may not reach.
            steps = {tenure.operation: step, other.operation: its_step}
            is_headless = any(x.caller.hosts[0] not in x.steady for x in (tenure, other))
            is_headless &= self._site.kind == "listed" and bool(steps.pop("down", None))
            if is_headless and list(steps.values()) == ["save"]:
                continue
            apart = not tenure.steady & other.steady
            headless = tenure.operation in _HEADLESS or other.operation in _HEADLESS
            differ = tenure.caller.hosts != other.caller.hosts
            if not (apart and (headless or differ)) and not self.may_have_two_heads:
                self.breach(ONE_HOLDER, f"{tenure} and {other} change the cluster at once")
        changes.append((tenure, step))
        del changes[:-200]

    def _own_claim(self, tenure, cluster, host):
        others = [x.cluster for x in host.nodes.values() if x.ray and x.cluster != cluster]
        if isinstance(tenure, str) and host.claim and host.claim[1].cluster != cluster:
            others.append(f"the claim of {host.claim[1].cluster}")
        if others:
            self.breach(ONE_CLAIM, f"{tenure} starts Ray on {host.name} beside {others[0]}")

    def _consent(self, tenure, host, node):
        if node.head is None or tenure.force or tenure.operation == "down":
            return
        for name, job in node.ray.submitted.items():
            if self.jobs.get(name, math.inf) < tenure.began and not job.info.status.is_terminal:
                self.breach(CONSENT, f"{tenure} stops the head on {host.name} under {name}")

    def _stays_down(self, tenure, cluster, host):
        """Nobody can know of a `down` without reaching a host that it reached."""
        if self._site.kind == "listed" and self.may_have_two_heads:
            return
        for name, since in self._stopped[cluster].items():
            if name in tenure.steady and since < tenure.began:
                self.breach(STAYS_DOWN, f"{tenure} starts {host.name}; a down stopped {name}")
