"""What counts as a secret, and where it is found."""

import json
import logging

import pytest

from glmpatch.host.log_secrets import hide_in_log
from glmpatch.host.secrets import (
    hide,
    hide_in_results,
    hide_in_words,
    holds_secret,
    is_secret,
    known_secrets,
)

KEY = "harbour-4f9a"
STORE = "--kv-transfer-config"


@pytest.mark.parametrize(
    "name",
    [
        *("--api-key", "--api_k", "--hf-tok", "HF_TOKEN", "VLLM_API_KEYS", "S3_ACCESS_KEY_ID"),
        *("PGPASSWORD", "REDIS_PASS", "SECRET_KEY_BASE", "accessToken", "apikey", "API_KEY_2"),
        *("OTEL_EXPORTER_OTLP_HEADERS", "AZURE_STORAGE_CONNECTION_STRING", "x-auth"),
        *("pwd", "MYSQL_PWD", "creds", "passcode", "hftoken", "masterkey", "token_value"),
        "auth_header",
    ],
)
def test_names_of_secrets(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name",
    [
        *("--max-num-batched-tokens", "--tokenizer", "--ssl-keyfile", "num_speculative_tokens"),
        *("eos_token", "eos_token_id", "ms_per_token", "pass_config", "monkey", "PWD", "PATH"),
        "OLDPWD",
    ],
)
def test_other_names(name):
    assert not is_secret(name)


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "first", KEY],
        [f"--hf-token={KEY}"],
        [f"{STORE}.extra.password", KEY],
        [f"{STORE}.credentials.user={KEY}"],
        [STORE, json.dumps({"extra": {"password": f'a"b {KEY}'}})],
        [STORE, json.dumps({"credentials": {"of": ["me", KEY]}})],
        [STORE, json.dumps({"extra": json.dumps({"accessToken": KEY})})],
        [f"{STORE}=" + json.dumps({"url": f"redis://:{KEY}@store:6379"})],
        [STORE, f"{{'api_key': ['first', '{KEY}']}}"],
        ["--download-dir", f"s3://me:a/{KEY}@bucket/model"],
        ["--otlp-traces-endpoint", f"https://traces.test/v1?sig={KEY}&x=1"],
        [STORE, json.dumps({"url": f"me:{KEY}@store:6379"})],
        [STORE, json.dumps({"url": f"redis://me:it's-{KEY}@store"})],
        [STORE, json.dumps({"weights": {f"redis://me:{KEY}@store": 1}})],
        [STORE, json.dumps({"args": ["--password", KEY]})],
        [STORE, json.dumps({"args": f"--user me --password {KEY} -v"})],
        [STORE, json.dumps({"env": [{"name": "HF_TOKEN", "value": KEY}]})],
        [STORE, json.dumps({"send": [f"X-Api-Key: {KEY}", f"Authorization: Token {KEY}"]})],
        [STORE, json.dumps({"yaml": f"user: me\npassword: {KEY}"})],
        ["--anything", f"Server=store;Password={KEY};"],
    ],
)
def test_a_secret_is_hidden_on_a_command_line_and_where_a_log_repeats_it(words):
    assert holds_secret(words)
    shown = hide_in_words([*words, "--max-num-seqs", "8"])
    assert KEY not in " ".join(shown)
    assert shown[-2:] == ["--max-num-seqs", "8"]
    log = f"INFO non-default args: {words!r}"
    assert KEY not in hide(log, known_secrets(words, {}))


@pytest.mark.parametrize(
    "words",
    [
        [STORE, json.dumps({"kv_connector_extra_config": {"licence": KEY, "bytes": 123456}})],
        [f"{STORE}.kv_connector_extra_config.licence={KEY}", "--cpu-offload-gb=123456"],
        ["--model-loader-extra-config", json.dumps({"send": ["Auth", KEY]}), "--seed=123456"],
        ["--additional_config", json.dumps({"key": {"value": KEY}}), "--seed", "123456"],
    ],
)
def test_a_result_keeps_no_text_of_a_plugins_settings_whatever_its_name(words):
    shown = " ".join(hide_in_results([*words, "--kv-cache-dtype", "fp8"]))
    assert KEY not in shown
    assert "123456" in shown and shown.endswith("--kv-cache-dtype fp8")


def test_other_words_stay_as_they_were_written():
    words = ["--hf-overrides", '{"eos_token":"x",  "a": NaN}', "--url", "http://h:80/m@main", "-tp"]
    words += [json.dumps({"key": {"op": "moe"}, "keys": 32, "token": None})]
    words += ["vllm/openai:v1@sha256:0", "argument --api-key: expected one", "api_key: applied"]
    assert hide_in_words(words) == words


def test_a_password_is_known_as_a_url_spells_it_and_as_it_is_meant():
    known = known_secrets(["--store", "redis://me:open%20sesame@store"], {})
    assert hide("open%20sesame or open sesame", known) == "*** or ***"


def test_vllms_log_keeps_no_secret_in_a_message_or_a_traceback(request, caplog):
    factory, log = logging.getLogRecordFactory(), logging.getLogger("vllm_store")
    request.addfinalizer(lambda: logging.setLogRecordFactory(factory))
    hide_in_log([KEY])
    log.error("100%% of %s", KEY, exc_info=ConnectionError(f"refused {KEY}"))
    assert "100% of ***\nConnectionError: refused ***" in caplog.text


def test_variables_give_their_secrets_and_keep_their_switches():
    environ = {"A_TOKEN": KEY, "USE_KEY": "1", "PROXY": "http://me:sesame-open@proxy.test"}
    found = known_secrets((), environ)
    assert hide(f"1 of {KEY}, then sesame-open", found) == "1 of ***, then ***"
    assert hide("as hf_" + "a1" * 17) == "as ***"
