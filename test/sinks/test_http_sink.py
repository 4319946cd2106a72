"""The http sink, and through it the HTTP client, driven as a relay drives them."""

import base64
import json
import random
import threading
import time
from email.utils import formatdate
from urllib.parse import parse_qsl, unquote

import pytest
from standardwebhooks import Webhook

from harness.certificates import Authority
from harness.machine import free_port
from harness.sender import Sender, check
from harness.web import HANG_UP, SILENCE, Receiver, Reply

STRUCTURED = "application/cloudevents+json"
SECRET = "whsec_" + base64.b64encode(b"k" * 32).decode()
NEXT_SECRET = "whsec_" + base64.b64encode(b"n" * 25).decode()


def sender_to(receiver, *, env=None, batch_size=0, **options):
    return Sender("http", {"url": receiver.url + "/hook"} | options, env=env, batch_size=batch_size)


def deliver_one(receiver, options=None, body="{}", **fields):
    with sender_to(receiver, **options or {}) as sender:
        sender.send(body, **fields)
        sender.wait_for_delivery()
    return receiver.accepted[-1]


@pytest.mark.smoke
def test_events_are_posted_over_one_connection(receiver):
    with sender_to(receiver, headers={"X-Api-Key": "k"}, token="t") as sender:
        for number in range(20):
            sender.send(str(number), key="a", headers={"tenant": "7"})
        sender.wait_for_delivery()
    assert [request.json() for request in receiver.requests] == list(range(20))
    assert len({request.client_port for request in receiver.requests}) == 1
    sent = receiver.requests[0].headers
    wanted = {"Content-Type": "application/json", "X-Api-Key": "k", "Authorization": "Bearer t"}
    assert (wanted | {"tenant": "7", "outbox-key": "a"}).items() <= dict(sent).items()


def test_only_the_headers_that_the_sink_sets_are_closed_to_options(receiver):
    own = {"WebHook-Request-Origin": "shop.example", "Outbox-Region": "eu"}
    sent = deliver_one(receiver, {"headers": own}, headers={"WebHook-Request-Rate": "1"}).headers
    assert (own | {"header-WebHook-Request-Rate": "1"}).items() <= dict(sent).items()
    for name in ("Webhook-Id", "webhook_signature", "webhook-timestamp", "Outbox-Key"):
        assert (
            "cannot set" in check("http", {"url": receiver.url, "headers": {name: "x"}})["error"]["message"]
        )


def test_a_grant_names_its_audience_and_resource(receiver):
    grant = {
        "oauth2_token_url": receiver.url + "/token",
        "oauth2_client_id": "a",
        "oauth2_client_secret": "b",
    }
    grant |= {"oauth2_audience": "https://api.example/?a&b", "oauth2_resource": "urn:orders"}
    receiver.script.append(Reply(200, {"access_token": "t"}))
    assert deliver_one(receiver, grant).headers["Authorization"] == "Bearer t"
    assert dict(parse_qsl(receiver.requests[0].body.decode())) == {
        "grant_type": "client_credentials",
        "audience": "https://api.example/?a&b",
        "resource": "urn:orders",
    }


def test_a_large_body_does_not_wait_for_permission(receiver):
    body = bytes(range(256)) * 20000
    request = deliver_one(receiver, body=body, content_type="application/octet-stream")
    assert request.body == body
    assert "Expect" not in request.headers


@pytest.mark.parametrize("status", [200, 201, 202, 207, 299])
def test_any_2xx_is_delivered(receiver, status):
    receiver.rule = Reply(status)
    deliver_one(receiver)
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("status", [400, 413, 422])
@pytest.mark.parametrize("batch", [False, True])
def test_only_the_guilty_event_is_rejected(receiver, status, batch):
    receiver.rule = lambda request: (
        Reply(status, b"cannot take poison") if b"poison" in request.body else None
    )
    with sender_to(receiver, batch=batch) as sender:
        sender.write(sender.message('"poison"' if n == 6 else str(n), key="a") for n in range(1, 12))
        sender.wait_for_answers()
    [rejection] = sender.rejected
    assert (rejection.number, rejection.detail) == (6, "cannot take poison")
    assert rejection.cause == f"the receiver answered HTTP {status}"
    arrived = [n for request in receiver.accepted for n in (request.json() if batch else [request.json()])]
    assert arrived == [1, 2, 3, 4, 5, 7, 8, 9, 10, 11]


@pytest.mark.parametrize("status", [301, 307, 401, 403, 404, 408, 409, 429, 500, 503])
def test_any_other_status_is_an_outage(receiver, status):
    receiver.script.append(Reply(status, b"private words", {"Location": receiver.url + "/elsewhere"}))
    with sender_to(receiver) as sender:
        sender.send("{}")
        sender.wait_for_delivery()
    assert f"HTTP {status}" in sender.causes[0] and "private" not in sender.causes[0]
    assert [request.path for request in receiver.requests] == ["/hook", "/hook"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (HANG_UP, "no reply from"),
        (SILENCE, "Timeout"),
        (Reply(200, b"cut", {"Content-Length": "9", "Connection": "close"}), "partial"),
        (Reply(200, b"", {f"X-{n}": "x" * 5000 for n in range(90)}), "headers are too long"),
    ],
    ids=["hang-up", "silence", "cut short", "endless headers"],
)
def test_no_proper_reply_is_an_outage(receiver, reply, cause):
    receiver.script.append(reply)
    with sender_to(receiver, timeout_ms=700) as sender:
        sender.send("{}")
        sender.wait_for_delivery()
    assert cause in sender.causes[0]


def test_an_outage_names_only_the_server():
    port = free_port()
    with Sender("http", {"url": f"http://user:hunter2@127.0.0.1:{port}/private?key=private"}) as sender:
        sender.send("{}")
        assert sender.wait_for_outage() == f"no reply from http://127.0.0.1:{port}: Connection refused"
        with Receiver(port=port) as receiver:
            sender.wait_for_delivery()
    assert receiver.requests[0].headers["Authorization"] == "Basic dXNlcjpodW50ZXIy"


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(receiver, as_date):
    receiver.script.append(
        lambda _: Reply(
            429, headers={"Retry-After": formatdate(time.time() + 2.5, usegmt=True) if as_date else "1"}
        )
    )
    deliver_one(receiver)
    assert receiver.requests[1].time - receiver.requests[0].time >= 1


def test_a_huge_reply_is_cut_off_and_still_counts(receiver):
    receiver.script += [Reply(200, b"x" * 20_000_000), Reply(400, b"\xff\0" * 10_000_000)]
    with sender_to(receiver) as sender:
        sender.write(sender.message("{}", key="a") for _ in range(2))
        sender.wait_for_answers()
    assert sender.delivered == [1]
    assert sender.rejected[0].detail == "?" * 2000


def test_a_refusal_that_echoes_the_request_shows_no_secret(receiver):
    receiver.rule = lambda request: Reply(400, str(request.headers).encode())
    with sender_to(receiver, token="private-token", headers={"X-Key": "private-key"}) as sender:
        sender.send("{}")
        sender.wait_for_answers()
    assert "Authorization" in sender.rejected[0].detail and "private" not in sender.rejected[0].detail


def test_requests_overlap_up_to_the_limit(receiver):
    together = threading.Barrier(3, timeout=20)
    unanswered = []

    def gather(_):
        unanswered.append(len(receiver.requests) - len(receiver.accepted))
        together.wait()

    receiver.rule = gather
    with sender_to(receiver, max_in_flight=3) as sender:
        sender.write(sender.message("{}", key=str(n)) for n in range(12))
        sender.wait_for_delivery()
    assert max(unanswered) == 3 and not sender.causes


@pytest.mark.smoke
@pytest.mark.parametrize("batch", [False, True])
def test_each_key_stays_in_order_through_failures(receiver, batch):
    chance = random.Random(1)
    receiver.rule = lambda _: Reply(503) if chance.random() < 0.05 else None
    with sender_to(receiver, batch=batch, batch_size=4) as sender:
        sender.write(sender.message(str(n), key=str(n % 13)) for n in range(260))
        sender.wait_for_delivery()
    arrived = [n for request in receiver.accepted for n in (request.json() if batch else [request.json()])]
    assert sender.causes
    for key in range(13):
        assert [n for n in arrived if n % 13 == key] == list(range(key, 260, 13))


def test_a_batch_holds_only_what_an_array_can(receiver):
    with sender_to(receiver, batch=True, gzip=True) as sender:
        sender.write(
            [
                sender.message("1", key="a", content_type=STRUCTURED),
                sender.message("2", key="a", content_type=STRUCTURED),
                sender.message("3", key="a", headers={"ce-specversion": "1.0"}),
                sender.message(b"\xff", key="a", content_type="application/octet-stream"),
                sender.message("5", key="a"),
            ]
        )
        sender.wait_for_delivery()
    assert [(request.headers["Content-Type"], request.body) for request in receiver.requests] == [
        ("application/cloudevents-batch+json", b"[1,2]"),
        ("application/json", b"3"),
        ("application/octet-stream", b"\xff"),
        ("application/json", b"[5]"),
    ]
    assert receiver.requests[0].headers["Content-Encoding"] == "gzip"


def test_a_topic_stays_text_in_the_url(receiver):
    with sender_to(receiver, url=receiver.url + "/in/{topic}?t={topic}") as sender:
        sender.send("{}", topic="../a b?c=é#{topic}")
        sender.send("{}", topic="..")
        sender.wait_for_answers()
    encoded = "..%2Fa%20b%3Fc%3D%C3%A9%23%7Btopic%7D"
    assert [request.path for request in receiver.requests] == [f"/in/{encoded}?t={encoded}"]
    assert [rejection.number for rejection in sender.rejected] == [2]


@pytest.mark.smoke
def test_headers_stay_text(receiver):
    reserved = ["Host", "authorization", "Content-Length", "Transfer_Encoding", "webhook-id", "x-api-key"]
    encoded = {"lines": "a\r\nInjected: 1", "accents": "é 100%", "padded": " a "}
    headers = (
        dict.fromkeys(reserved, "mine") | encoded | {"a b:é": "1", "": "2", "empty": "", "plain": 'a "5%"'}
    )
    sent = deliver_one(receiver, {"headers": {"X-Api-Key": "k"}}, headers=headers).headers
    for name in reserved:
        assert sent[f"header-{name}"] == "mine" and "mine" not in sent.get_all(name, [])
    assert {name: unquote(sent[name]) for name in encoded} == encoded
    assert "Injected" not in sent
    assert (sent["a%20b%3A%C3%A9"], sent["header-"], sent["empty"], sent["plain"]) == ("1", "2", "", 'a "5%"')


def test_headers_that_no_server_takes_make_a_bad_event(receiver):
    with sender_to(receiver) as sender:
        sender.send("{}", headers={"note": "x" * 70000})
        sender.wait_for_answers()
    assert "64 kB" in sender.rejected[0].cause and not receiver.requests


@pytest.mark.parametrize("batch", [False, True])
def test_signatures_verify_with_each_secret(receiver, batch):
    receiver.script.append(Reply(500))
    with sender_to(receiver, signing_secret=f"{SECRET} {NEXT_SECRET}", batch=batch) as sender:
        sender.write(sender.message('{"a": "é"}', key="a") for _ in range(2))
        sender.wait_for_delivery()
    for request in receiver.requests:
        for secret in (SECRET, NEXT_SECRET):
            assert Webhook(secret).verify(request.body, dict(request.headers)) == request.json()
    ids = [request.headers["webhook-id"] for request in receiver.requests]
    assert ids[0] == ids[1] and len(set(ids)) == len(ids) - 1


def test_a_secret_file_may_come_late_and_be_wrong(receiver, tmp_path):
    path = tmp_path / "token"
    with sender_to(receiver, token={"file": str(path)}) as sender:
        sender.send("{}")
        sender.wait_for_outage("No such file")
        path.write_text("private\nInjected: 1")
        assert "private" not in sender.wait_for_outage("line break")
        path.write_text("right\n")
        sender.wait_for_delivery()
    assert [request.headers["Authorization"] for request in receiver.requests] == ["Bearer right"]


def test_only_the_option_chooses_a_proxy(receiver):
    with Receiver() as proxy:
        deliver_one(receiver, {"env": {"http_proxy": proxy.url, "ALL_PROXY": proxy.url, "no_proxy": ""}})
        assert not proxy.requests
        request = deliver_one(
            proxy, {"url": receiver.url + "/a", "proxy": proxy.url, "env": {"no_proxy": "*"}}
        )
    assert request.path == receiver.url + "/a"


def test_certificates_are_verified(tmp_path):
    authority = Authority(tmp_path)
    trusted = {"tls_ca_file": str(authority.certificate)}
    with (
        Receiver(authority.server_context()) as right,
        Receiver(authority.server_context("other")) as misnamed,
    ):
        for server, options, cause in [
            (right, {}, "certificate problem"),
            (right, {"tls_ca_file": str(Authority(tmp_path).certificate)}, "certificate problem"),
            (right, {"tls_ca_file": str(tmp_path / "absent.pem")}, "absent.pem"),
            (misnamed, trusted, "name"),
        ]:
            with sender_to(server, **options) as sender:
                sender.send("{}")
                sender.wait_for_outage(cause)
            assert not server.requests
        deliver_one(right, trusted)
        deliver_one(misnamed, {"tls_verify": False})


def test_a_replaced_ca_file_is_used(tmp_path):
    authority, path = Authority(tmp_path), Authority(tmp_path).certificate
    with Receiver(authority.server_context()) as server, sender_to(server, tls_ca_file=str(path)) as sender:
        sender.send("{}")
        sender.wait_for_outage("certificate")
        authority.certificate.replace(path)
        sender.wait_for_delivery()


@pytest.mark.smoke
def test_client_certificates(tmp_path):
    authority = Authority(tmp_path)
    client = authority.issue("client", password="private")
    trusted = {"tls_ca_file": str(authority.certificate)}
    files = trusted | {"tls_cert_file": str(client.certificate), "tls_key_file": str(client.key)}
    with Receiver(authority.server_context(require_client_certificate=True)) as server:
        for options in (trusted, files):
            with sender_to(server, **options) as sender:
                sender.send("{}")
                sender.wait_for_outage()
        assert not server.requests
        deliver_one(server, files | {"tls_key_password": "private"})
        deliver_one(server, trusted | {"tls_cert_file": str(authority.issue("client").bundle)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": None}, '"url" is required'),
        ({"url": "ftp://private@127.0.0.1/"}, "not a valid http or https URL"),
        ({"url": "127.0.0.1/private"}, "not a valid http or https URL"),
        ({"url": "http://127.0.0.1/private path"}, "not a valid http or https URL"),
        ({"url": "http://{topic}.invalid/"}, "in its host"),
        ({"url": "http://127.0.0.1/{event_type}"}, "placeholder"),
        ({"headers": {"a b": "private"}}, "not valid in HTTP"),
        ({"headers": {"Content-Length": "1"}}, "cannot set"),
        ({"headers": {"a": "private\r\nb: c"}}, "line break"),
        ({"headers": {"authorization": "private"}, "token": "private"}, "more than one option"),
        ({"signing_secret": "whsec_private!"}, "base64"),
        ({"oauth2_client_secret": "private"}, '"oauth2_token_url" is required'),
        ({"oauth2_token_url": "http://127.0.0.1/"}, '"oauth2_client_id" is required'),
        ({"tls_key_file": "/key.pem"}, '"tls_cert_file" is required'),
        ({"max_in_flight": 0}, "cannot be 0"),
        ({"timeout": 5}, "unknown option"),
    ],
)
def test_bad_options(options, message):
    error = check("http", {"url": "http://127.0.0.1/"} | options)["error"]
    assert error["sqlstate"] == "22023" and message in error["message"]
    assert "private" not in json.dumps(error)


def test_public_options_hold_no_secret():
    options = {
        "url": "https://a:private@127.0.0.1/?k=private",
        "token": "private",
        "headers": {"a": "private"},
    }
    shown = check("http", options | {"signing_secret": {"file": "/not/yet"}})["public_options"]
    assert "private" not in json.dumps(shown) and shown["signing_secret"] == {"file": "/not/yet"}
