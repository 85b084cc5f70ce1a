"""The search for unnamed state over a dict of variables, with no job around it."""

from rankguard.state.format.local_state import FOUND
from rankguard.worker.discovery.iterators.following import Iterators
from rankguard.worker.discovery.restorer import Restorer
from rankguard.worker.discovery.script.reach import Reach
from rankguard.worker.discovery.values.construction import Builder
from rankguard.worker.discovery.values.coverage import Coverage
from rankguard.worker.discovery.values.encoding import Codec
from rankguard.worker.discovery.values.kinds import Kinds
from rankguard.worker.discovery.values.secrets import Secrets
from rankguard.worker.discovery.values.variables import Variables
from rankguard.worker.discovery.watch.context import Context
from rankguard.worker.discovery.watch.tree import Tree
from rankguard.worker.frameworks.no_framework import NoFramework
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.protected.items import Protected


class Watched:
    """Variables, and the tree over them."""

    def __init__(self, values, saved=None, mutated=(), framework=None):
        framework = framework or NoFramework(None)
        objects = self.objects = framework.enter()
        script = ScriptCode(Watched)
        kinds = Kinds(script, framework.inspector(objects), framework.generator)
        codec = Codec(kinds, Builder(kinds), objects, framework.generator, Secrets(), lambda name: True)
        coverage = Coverage(Protected(objects, framework, print), kinds)
        iterators = Iterators(framework, RngSet({}), objects, print)
        self.values = values
        self.context = Context(codec, coverage, Reach(script), iterators)
        self.context.reach.take_globals = lambda: None
        variables = Variables("", values)
        variables.names = list(values)
        self.tree = Tree(self.context, [variables], {}, {})
        if saved:
            self.restorer = Restorer(codec, coverage, iterators, {"": variables}, saved)
            self.restorer.run()
            self.tree = Tree(self.context, [variables], saved, self.restorer.homes)
        self.tree.expect_writes(frozenset(), frozenset(mutated))
        self.tree.at_step_start = True
        self.capture()

    def capture(self):
        self.tree.capture(thorough=True)
        return {name.removeprefix(FOUND): data for name, data in self.tree.entries.items()}
