"""Imports the models of Paddle's own packages, without what they need for downloads and data."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from unittest.mock import MagicMock

# The `__init__` of each of these imports everything below it, so it is skipped.
BARE = """paddleclas paddleclas.ppcls paddleclas.ppcls.arch paddleclas.ppcls.arch.backbone
paddleclas.ppcls.arch.backbone.legendary_models paddleclas.ppcls.utils paddlenlp
paddlenlp.transformers paddleseg ppdet"""
STUBBED = """aistudio_sdk colorlog cv2 datasets filelock huggingface_hub jieba lap multiprocess
numba paddleclas.ppcls.utils.download paddleclas.ppcls.utils.save_load paddlenlp.data
paddlenlp.utils.download paddlenlp.utils.downloader paddlenlp.utils.log paddleseg.datasets
paddleseg.transforms paddleseg.utils.download ppdet.data ppdet.engine ppdet.modeling.mot
ppdet.utils.download pycocotools sentencepiece skimage sklearn tokenizers tqdm typeguard visualdl"""


class Stub(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{stubbed}.") for stubbed in STUBBED.split()):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name in BARE.split() and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader = self
            return spec
        return None

    def create_module(self, spec):
        return None if spec.name in BARE.split() else Stub(spec.name)

    def exec_module(self, module):
        if module.__name__ == "paddlenlp":
            module.__version__ = "2.8.1"
        if module.__name__ == "paddlenlp.transformers":
            module.__getattr__ = _from_transformers


def _from_transformers(name):
    """What PaddleNLP's models take from their parent package."""
    places = {
        "PretrainedModel": "model_utils",
        "register_base_model": "model_utils",
        "PretrainedConfig": "configuration_utils",
        "PretrainedTokenizer": "tokenizer_utils",
        "AddedToken": "tokenizer_utils",
    }
    if name not in places:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"paddlenlp.transformers.{places[name]}"), name)


@functools.cache
def _prepare():
    import paddle  # noqa: F401  It must find its own dependencies, not the stubs.

    sys.meta_path.insert(0, Finder())


def load(module):
    _prepare()
    return importlib.import_module(module)
