from pathlib import Path

import pytest

from hailwire.settings import SetupError, load_settings


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_options_beat_the_environment_then_dotenv_then_toml(monkeypatch):
    Path("hailwire.toml").write_text('grpc = "a:1"\nhttp = "a:1"\ndata = "a"\nkey = "a"')
    Path(".env").write_text("HAILWIRE_HTTP=b:1\nHAILWIRE_DATA=b\nHAILWIRE_KEY=b")
    monkeypatch.setenv("HAILWIRE_DATA", "c")
    monkeypatch.setenv("HAILWIRE_KEY", "c")

    settings = load_settings(key="d", grpc=None)

    assert (settings.grpc, settings.http, str(settings.data), settings.key) == (
        "a:1",
        "b:1",
        "c",
        "d",
    )


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("hailwire.toml", b'databse = "x"', "'databse' in hailwire.toml .* did you mean database"),
        ("hailwire.toml", b'grpc = "5201"', "grpc in hailwire.toml: must be host:port"),
        ("hailwire.toml", b"grpc = ", "not valid TOML"),
        ("hailwire.toml", 'data = "x"'.encode("utf-16"), "save it as UTF-8"),
        ("hailwire.toml", b'data = ""', "data in hailwire.toml: is empty"),
        ("hailwire.toml", rb'data = "C:\new"', "data in hailwire.toml: .* single quotes"),
        ("hailwire.toml", b"[models.gpt-4.1]", r'needs quotes: \[models."gpt-4.1"\]'),
        (".env", rb'HAILWIRE_PROFILE="C:\temp"', "HAILWIRE_PROFILE in .env: .* single quotes"),
        (".env", b"LLM_ENDPOINT=localhost:11434", "LLM_ENDPOINT in .env: must start with http"),
        (".env", "LLM_API_KEY=“k”".encode(), "a character that no key has"),
        (".env", b"HAILWIRE_ALLOWED_HOSTS=[a.test, b.test]", "without quotes or brackets"),
        (".env", b"HAILWIRE_ALLOWED_HOSTS=a.test;b.test", "commas between"),
        (".env", b'$env:HAILWIRE_KEY="hw_x"', "line 1 of .env is not NAME=value"),
        (".env", b"HAILWIRE_KEY=", "HAILWIRE_KEY in .env: is empty"),
        (".env", b"HAILWIRE_ULR=x", "did you mean HAILWIRE_URL"),
        (".env", b"HAILWIRE_KEY hw_x", "line 1 of .env is not NAME=value"),
    ],
)
def test_a_mistake_is_named_with_its_source(file, content, cause):
    Path(file).write_bytes(content)

    with pytest.raises(SetupError, match=cause):
        load_settings()


def test_files_saved_on_windows_read_the_same():
    Path("hailwire.toml").write_bytes(b'\xef\xbb\xbfdata = "a"\r\n')
    Path(".env").write_bytes(b"\xef\xbb\xbfHAILWIRE_KEY=b\r\n")

    assert (load_settings().data, load_settings().key) == (Path("a"), "b")


def test_values_are_read_as_people_type_them():
    Path("hailwire.toml").write_text('llm_model_id = "gpt "\nagents_file = "~/agents.json"')
    Path(".env").write_text("HAILWIRE_LOG_FORMAT=JSON\nHAILWIRE_ALLOWED_HOSTS=[::1], a.test")

    settings = load_settings()

    assert (settings.llm_model_id, settings.agents_file) == ("gpt", Path.home() / "agents.json")
    assert (settings.log_format, settings.allowed_hosts) == ("json", ["[::1]", "a.test"])


def test_the_owners_key_goes_to_no_other_server():
    Path(".hailwire").mkdir()
    Path(".hailwire/owner.key").write_text("hw_x\n")

    assert load_settings().client_key() == "hw_x"
    with pytest.raises(SetupError, match=r"no key for the server at other\.test"):
        load_settings(url="grpc://other.test").client_key()
