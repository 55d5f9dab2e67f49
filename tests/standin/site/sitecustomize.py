"""Python imports this as it starts, so every process under the stand-in gets its Python half."""

import atexit
import importlib
import importlib.util
import sys
import time


class Followers:
    """Installs each part once the package that it serves has been imported."""

    def __init__(self, parts):
        self.parts = parts

    def find_spec(self, name, path, target=None):
        if not (part := self.parts.pop(name, None)):
            return None
        spec = importlib.util.find_spec(name)
        self.parts[name] = part  # a search need not end in an import
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            importlib.import_module(part).install()

        spec.loader.exec_module = execute_and_install
        return spec


# After a backward pass, torch's thread for the device needs the GIL once more. It aborts the
# process if Python has begun to exit by then, which is likely where kernels take no time.
atexit.register(time.sleep, 0.05)
sys.meta_path.insert(0, Followers({"torch": "standin.operators", "mmopt": "standin.kernels"}))
