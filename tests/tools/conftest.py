import functools
import shutil

import pytest
from octavo.configs.vocabulary import synthetic_tokenizer


@pytest.fixture(scope="session")
def reading(tiny, tmp_path_factory):
    """A tiny checkpoint's folder, with a tokenizer that makes a token of each byte."""

    @functools.cache
    def folder(variant):
        copy = shutil.copytree(tiny(variant), tmp_path_factory.mktemp("reading") / variant)
        synthetic_tokenizer(256).save(str(copy / "tokenizer.json"))
        return str(copy)

    return folder
