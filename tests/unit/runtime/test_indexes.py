from lockstep._runtime.environments.indexes import installer_environment


def test_pips_index_and_certificate_reach_the_installers(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = https://index.invalid/simple\ncert = /company.pem")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    for name in ("PIP_INDEX_URL", "PIP_CERT", "SSL_CERT_FILE", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    settings = installer_environment()
    assert settings["UV_DEFAULT_INDEX"] == "https://index.invalid/simple"
    assert settings["SSL_CERT_FILE"] == "/company.pem"
