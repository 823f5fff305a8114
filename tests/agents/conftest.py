import pytest

from tests.support.processes import vigor_server
from tests.support.scripted_allocator import ScriptedAllocator, tool_tokenizer


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    tool_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture(scope="module")
def allocator():
    yield (scripted := ScriptedAllocator(tool_tokenizer()))
    scripted.close()


@pytest.fixture(scope="module")
def agents_server(tokenizer_folder, allocator):
    def server(*flags, **options):
        common = ("--model", tokenizer_folder, "--allocator", allocator.url, "--workers", 1)
        return vigor_server("agents", *common, *flags, **options)

    return server
