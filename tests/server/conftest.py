import warnings

import pytest
from support.serving import SCRIPTED, Server, bare_checkpoint


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    return bare_checkpoint(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="session")
def start(bare):
    """Starts a server with the scripted engine and one token a byte."""
    return lambda *flags, **options: Server(bare, "--load-format", "dummy", *flags, command=SCRIPTED, **options)


@pytest.fixture(scope="session")
def server(start):
    with start("--api-key", "key-one", "--api-key", "key-two", key="key-one") as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    return server.client()


@pytest.fixture(autouse=True)
def _allow_completions():
    warnings.filterwarnings("ignore", "deprecated$")  # the SDK says so of /v1/completions
