"""Where the clients find their credentials, endpoint and region. Every address here is a server of the test's own."""

import json
import os
import threading

import pytest

from raygnn import InputError
from raygnn.storage.buckets import clients, credentials
from raygnn.storage.locations import open_folder
from tests.support.fake_bucket import error

on_s3 = pytest.mark.parametrize("server", ["s3"], indirect=True)
on_gcs = pytest.mark.parametrize("server", ["gs"], indirect=True)


@pytest.fixture
def aws(remote, tmp_path, monkeypatch):
    """An empty `~/.aws`, with no keys in the environment."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if name not in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


def signature(folder, server):
    folder.write("a", b"")
    return server.requests[-1].headers["Authorization"]


def keys(profile, key):
    return f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = made-up\n"


def refusal(folder):
    with pytest.raises(InputError) as raised, folder.first_contact("output"):
        folder.names()
    return str(raised.value)


@on_s3
def test_profiles_are_read_and_variables_come_first(remote, server, aws, monkeypatch):
    (aws / "credentials").write_text(keys("default", "USUAL") + keys("other", "OTHER"))
    assert "Credential=USUAL/" in signature(remote, server)
    monkeypatch.setenv("AWS_PROFILE", "other")
    assert "Credential=OTHER/" in signature(remote, server)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "VARIABLE\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    assert "Credential=VARIABLE/" in signature(remote, server)


@on_s3
def test_a_profiles_role_is_assumed(remote, server, aws):
    (aws / "credentials").write_text(keys("base", "BASE"))
    (aws / "config").write_text("[default]\nrole_arn = arn:aws:iam::123456789012:role/made-up\nsource_profile = base\n")
    granted = (
        b"<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLE</AccessKeyId>"
        b"<SecretAccessKey>made-up</SecretAccessKey><SessionToken>session</SessionToken>"
        b"<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
    )
    server.intercept("POST", "", lambda _: (200, {}, granted))
    assert "Credential=ROLE/" in signature(remote, server)
    assert server.requests[-1].headers["x-amz-security-token"] == "session"


@on_s3
def test_without_credentials_requests_are_unsigned_until_one_is_refused(remote, server, aws):
    assert signature(remote, server) is None
    (aws / "credentials").write_text(keys("default", "LATER"))
    server.intercept("GET", "/a", lambda _: error(403, "AccessDenied"))
    with pytest.raises(PermissionError):
        remote.read("a")
    assert "Credential=LATER/" in signature(remote, server)


@on_s3
def test_a_failed_search_for_credentials_shows_no_secret(remote, aws, monkeypatch):
    (aws / "config").write_text("[default]\ncredential_process = sh -c 'echo hunter2 >&2; exit 1'\n")
    text = refusal(remote)
    assert "no credentials (CredentialRetrievalError). Check AWS_ACCESS_KEY_ID" in text and "hunter2" not in text
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert "no credentials (ProfileNotFound)" in refusal(remote)


@on_s3
def test_the_search_for_credentials_has_a_deadline(remote, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(credentials, "_search_aws", ended.wait)
    monkeypatch.setattr(credentials, "SEARCH_S", 0.01)
    clients.forget()
    assert "the search took over 0.01 s" in refusal(remote)
    ended.set()


@on_s3
def test_a_buckets_own_region_wins(remote, server, monkeypatch):
    server.region = "eu-north-1"
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert "/eu-north-1/s3/" in signature(remote, server)


@on_s3
def test_on_aws_the_endpoint_follows_the_buckets_region(remote, server, aws, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    server.region, asked = "eu-north-1", []
    monkeypatch.setattr(clients, "_aws_endpoint", lambda region: asked.append(region) or server.url)
    remote.write("a", b"")
    assert asked == ["us-west-2", "eu-north-1"]


@on_s3
@pytest.mark.parametrize(("general", "for_s3"), [("{url}/", ""), ("http://127.0.0.1:1", "{url}")])
def test_the_endpoint_for_s3_comes_before_the_general_one(remote, server, monkeypatch, general, for_s3):
    monkeypatch.setenv("AWS_ENDPOINT_URL", general.format(url=server.url))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", for_s3.format(url=server.url))
    assert remote.names() == []


def test_a_bad_endpoint_is_named_and_not_shown(remote, server, monkeypatch):
    for name in ("AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST"):
        monkeypatch.setenv(name, server.url.replace("//", "//me:hunter2@"))
    assert "does not give an address" in (text := refusal(remote)) and "hunter2" not in text


def test_a_missing_bucket_is_named(remote, server):
    assert "there is no bucket 'nowhere'" in refusal(open_folder(f"{server.scheme}://nowhere/x"))


@pytest.fixture
def google_file(remote, server, tmp_path, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "made-up")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    return tmp_path / "google.json"


@on_gcs
def test_googles_federated_credentials_are_used(remote, server, google_file, tmp_path):
    (tmp_path / "identity").write_text("made-up")
    account = {
        "type": "external_account",
        "audience": "made-up",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/sts/token",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    google_file.write_text(json.dumps(account))
    server.intercept("POST", "token", lambda _: (200, {}, b'{"access_token": "granted", "expires_in": 3600}'), times=9)
    assert signature(remote, server) == "Bearer granted"


@on_gcs
def test_a_damaged_google_file_is_not_shown(remote, google_file):
    google_file.write_text('{"type": "hunter2"}')
    assert "Check GOOGLE_APPLICATION_CREDENTIALS" in (text := refusal(remote)) and "hunter2" not in text
