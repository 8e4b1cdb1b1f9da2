import pytest

from tgi_adapter.adapters import adapter_of_tgi_request, parse_adapters
from tgi_backends.common.errors import LoadError


def test_tgis_three_forms():
    assert parse_adapters("org/a, org/b@v2,c=/my adapters/c@1=x,org/a,\r\n") == [
        ("org/a", None, None),
        ("org/b", None, "v2"),
        ("c", "/my adapters/c@1=x", None),
    ]


@pytest.mark.parametrize("text", ["=folder", "a=", "a@", "@v2", "a=x,a=y", "a,a@v2"])
def test_a_malformed_or_ambiguous_list_is_refused(text):
    with pytest.raises(LoadError, match="--lora-adapters has"):
        parse_adapters(text)


@pytest.mark.parametrize(
    ("name", "is_chat", "loaded", "expected"),
    [
        ("a", False, ["a"], "a"),
        ("a", True, ["a"], "a"),
        ("typo", False, ["a"], "typo"),  # for the engine to refuse
        ("gpt-4", True, ["a"], None),
        ("gpt-4", False, [], None),
        ("org/model", False, ["a"], None),
    ],
)
def test_under_tgis_router_a_name_may_be_a_model_or_an_adapter(name, is_chat, loaded, expected):
    assert adapter_of_tgi_request(name, is_chat, loaded, "/data/models--org--model/snapshots/0a") == expected
