"""Changes a module once it has been imported, in the processes that import it."""

import sys

_changes = {}


def after_import(name):
    """Decorates a function of that module."""

    def register(change):
        _changes.setdefault(name, []).append(change)
        return change

    return register


class _Finder:
    def find_spec(self, name, path, target=None):
        if name not in _changes:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if not (spec := next(filter(None, others), None)):
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            for change in _changes[name]:
                change(module)

        spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, _Finder())
