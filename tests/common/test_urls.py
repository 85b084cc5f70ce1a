"""A URL in place of a path is refused, and nothing is created."""

import re
from pathlib import Path

import pytest

import rankguard
from rankguard.cli.main import main
from rankguard.common.paths import refuse_url
from rankguard.launcher.config.flags import FLAGS

TAKE_A_PATH = [flag for flag in FLAGS.values() if re.search("DIR|FILE|PATH", flag.metavar)]
both_forms = pytest.mark.parametrize("url", ["s3://bucket/run.json", "s3:/bucket/run.json"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rankguard.launcher.parent_process.run_and_wait", lambda *_: pytest.fail("the job was started"))
    Path("t.py").touch()


@pytest.fixture
def refusal(capsys):
    def refuse(*words):
        before = set(Path().iterdir())
        assert main(words) == 2
        assert set(Path().iterdir()) == before
        (line,) = capsys.readouterr().err.splitlines()
        assert "is a URL" in line and "mount the storage" in line
        return line

    return refuse


@pytest.mark.parametrize(
    "url",
    [
        *("gs://b", "HDFS://node:8020/x", "abfss://c@a/x", "s3://", " s3://b", "git+ssh://h/x", "./s3://b"),
        *("simplecache::s3://b", "simplecache::s3:/b", "file:///data", Path("s3://b"), Path("oss://b") / "run"),
    ],
)
def test_urls(url):
    with pytest.raises(rankguard.UsageError, match="is a URL"):
        refuse_url(url)


@pytest.mark.parametrize(
    "path", ["run:1", "a:b/c", "2026-01-01T10:00:00/ckpt", "./s3:/b", "/data/s3:/b", "x//y", "lr:"]
)
def test_paths_with_a_colon(path):
    assert FLAGS["checkpoint_dir"].parse(path) == Path.cwd() / path


def test_a_flag_that_gives_a_path_says_so_in_its_help():
    for flag in set(FLAGS.values()) - set(TAKE_A_PATH):
        try:
            value = flag.parse("some/place")
        except ValueError:
            continue
        assert not isinstance(value, Path), flag.name


@both_forms
@pytest.mark.parametrize("flag", TAKE_A_PATH, ids=lambda flag: flag.name)
def test_every_flag_from_every_source(refusal, monkeypatch, flag, url):
    for command in ("run", "train", "drill"):
        assert f"--{flag.name}={url}" in refusal(command, f"--{flag.name}={url}", "t.py")
    if flag.name != "config":
        Path("job.yaml").write_text(f"{flag.name}: {url}")
        assert f"--{flag.name}={url} (from --config" in refusal("run", "--config=job.yaml", "t.py")
    for variable in flag.variables:
        with monkeypatch.context() as patched:
            patched.setenv(variable, url)
            assert f"(from {variable})" in refusal("run", "t.py")


@both_forms
@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("run {}", "the task"),
        ("train {}", "the config"),
        *((f"train --{name}={{}} t.py", f"--{name}=") for name in ("restart", "init-model", "finetune", "output")),
        *((f"{verb} --log_dir={{}}", "--log_dir=") for verb in ("status", "pause", "resume", "save", "stop")),
        *((f"{verb} {{}}", "the log folder") for verb in ("status", "stop", "report")),
        ("status --tls_ca={}", "--tls_ca"),
        ("save --tls_ca={}", "--tls_ca"),
        ("report . -o {}", "--output="),
        ("controller --tls_cert={}", "--tls_cert"),
        ("controller --tls_key={}", "--tls_key"),
    ],
)
def test_the_other_commands(refusal, command, named, url):
    assert named in refusal(*command.format(url).split())


@both_forms
@pytest.mark.parametrize(
    ("words", "variable", "value"),
    [
        ("run t.py", "RANKGUARD_MODES", "{{ATO:1,ATO_PATH:{}}}"),
        ("run t.py", "TORCHELASTIC_ERROR_FILE", "{}"),
        ("status", "RANKGUARD_TLS_CA", "{}"),
        ("controller", "RANKGUARD_TLS_CERT", "{}"),
    ],
)
def test_variables(refusal, monkeypatch, words, variable, value, url):
    monkeypatch.setenv(variable, value.format(url))
    assert url in refusal(*words.split())


@pytest.mark.parametrize("kind", [str, Path])
def test_save_and_load(kind):
    with pytest.raises(rankguard.UsageError, match=r"rankguard.save\(\): s3:/+b/run is a URL"):
        rankguard.save(kind("s3://b/run"), {"a": 1})
    with pytest.raises(rankguard.UsageError, match=r"rankguard.load\(\): s3:/+b/run is a URL"):
        rankguard.load(kind("s3://b/run"))
    assert list(Path().iterdir()) == [Path("t.py")]
    rankguard.save(kind("lr:0.1/run"), {"a": 1})
    assert rankguard.load(kind("lr:0.1/run")) == {"a": 1}
