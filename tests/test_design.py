"""The public names are the ones that the reference shows, and imports run one way."""

import ast
import graphlib
import inspect
import re

import asyncrl
from asyncrl.models.policy import Policy
from tests.toys import ROOT

PUBLIC = """
    Trainer Stats ActorStats Evaluation Limits Logging Supervision Rank Ray
    PPOAgent DQNAgent SACAgent ChatAgent BaseAgent
    PPO IMPALA DQN SAC GRPO Schedule Trajectories Model LanguageModel
    Pool threaded Spaces TextTask Episode
    load AsyncPolicy Sampler PolicyState connect Client
    PolicyWorker WeightReceiver pull_weights
    Plan Batch ReplayBatch ActorCritic SlidingWindows WholeEpisodes vtrace estimate_advantages
    AsyncRLError CheckpointError EnvError EpisodeError LearnerError ObservationError
    OverloadedError PolicyError ProcessError SettingsError UnavailableError UsageError
"""
REFERENCE = (ROOT / "docs/api.md").read_text()
INSTANCES = {
    "trainer": asyncrl.Trainer,
    "agent": asyncrl.PPOAgent,
    "chat_agent": asyncrl.ChatAgent,
    "episode": asyncrl.Episode,
    "policy": Policy,
    "server": asyncrl.AsyncPolicy,
    "client": asyncrl.Client,
}


def test_the_public_names_are_pinned_and_in_the_reference():
    assert sorted(asyncrl.__all__) == sorted(PUBLIC.split())
    assert set(re.findall(r"`[\w ]*asyncrl\.(\w+)", REFERENCE)) == set(asyncrl.__all__)
    assert all(inspect.getdoc(getattr(asyncrl, name)) for name in asyncrl.__all__)


def test_the_reference_shows_every_call_of_the_main_classes():
    for instance in INSTANCES.keys() - {"policy"}:  # whose other members are the runtime's
        public = {name for name in dir(INSTANCES[instance]) if not name.startswith("_")}
        assert set(re.findall(rf"[` ]{instance}\.(\w+)", REFERENCE)) >= public - {"load"}


def test_the_references_signatures_are_the_real_ones():
    calls = re.findall(r"`(await |async with |async for )?([\w.]+)\(([^`]*)\)`", REFERENCE)
    assert len(calls) > 60
    for keyword, path, arguments in calls:
        first, *rest = path.split(".")
        function = INSTANCES.get(first, asyncrl)
        for name in rest:
            function = getattr(function, name)
        shown = eval(f"lambda {arguments.strip('.')}: None", {"Sampler": asyncrl.Sampler})
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
            for f in (function, shown)
        )
        ours = [parameter for parameter in ours if parameter[0] != "self"]
        assert ours == theirs or arguments == "...", path
        assert keyword == "await " or not inspect.iscoroutinefunction(function), path


def test_imports_follow_the_architecture():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"\w+", row)}
    modules, packages = {}, {}
    for file in (ROOT / "asyncrl").rglob("[!_]*.py"):
        path = file.relative_to(ROOT).with_suffix("").parts
        nodes = list(ast.walk(ast.parse(file.read_text())))
        names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
        modules[path] = {tuple(name.split(".")) for name in names if name.startswith("asyncrl")}
        used = {other[1] for other in modules[path]} - {path[1]}
        assert [name for name in used if depths[name] < depths[path[1]]] == [], file
        packages.setdefault(path[1], set()).update(used)
    assert packages.keys() == depths.keys()
    for graph in (modules, packages):
        graphlib.TopologicalSorter(graph).prepare()  # which raises at a circle
