from lockstep._runtime.environments.indexes import installer_environment


def test_pips_index_and_certificate_reach_the_installers(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(
        "[global]\nquiet = 1\nindex-url = https://index.invalid/simple\ncert = /company.pem"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    for name in ("PIP_INDEX_URL", "PIP_CERT", "SSL_CERT_FILE", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    settings = installer_environment()
    assert settings["UV_DEFAULT_INDEX"] == "https://index.invalid/simple"
    assert settings["SSL_CERT_FILE"] == "/company.pem"


def test_of_two_files_the_one_that_pip_prefers_wins(tmp_path, monkeypatch):
    (tmp_path / "z" / "pip").mkdir(parents=True)
    for file, name in (("a.conf", "preferred"), ("z/pip/pip.conf", "system")):
        (tmp_path / file).write_text(f"[global]\nextra-index-url = https://{name}.invalid/simple")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "a.conf"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "z"))
    for name in ("PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    assert installer_environment()["UV_EXTRA_INDEX_URL"] == "https://preferred.invalid/simple"
