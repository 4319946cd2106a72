"""moto's SQS on loopback, behind a front that checks each signature with botocore and can be scripted."""

import json
import re
import threading
import uuid
from typing import Any

from botocore.auth import SigV4Auth  # type: ignore[import-untyped]
from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]
from botocore.credentials import Credentials  # type: ignore[import-untyped]
from moto.moto_server.werkzeug_app import create_backend_app

from harness.web import Receiver, Reply, Request

REGION = "eu-central-1"
KEY_ID = "AKIDEXAMPLE"
SECRET_KEY = "dummy/secret+key"

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=([^/]+)/[^,]+, ?SignedHeaders=([^,]+), ?Signature=([0-9a-f]{64})"
)


def error(status: int, code: str, message: str = "") -> Reply:
    return Reply(status, {"__type": f"com.amazonaws.sqs#{code}", "message": message})


class Sqs(Receiver):
    def __init__(self) -> None:
        super().__init__()
        self.secret_keys = {KEY_ID: SECRET_KEY}
        self.session_token: str | None = None
        self._moto: Any = create_backend_app("sqs").test_client()
        self._lock = threading.Lock()

    def create_queue(self, *, fifo: bool = False, **attributes: str) -> str:
        name = uuid.uuid4().hex + (".fifo" if fifo else "")
        attributes |= {"FifoQueue": "true"} if fifo else {}
        self._call("CreateQueue", QueueName=name, Attributes=attributes)
        return f"{self.url}/123456789012/{name}"

    def options(self, queue_url: str) -> dict[str, Any]:
        """For a sink."""
        return {
            "queue_url": queue_url,
            "region": REGION,
            "access_key_id": KEY_ID,
            "secret_access_key": SECRET_KEY,
        }

    def drain(self, queue_url: str) -> list[dict[str, Any]]:
        """Receive and delete all that the queue holds."""
        wanted = {"MaxNumberOfMessages": 10, "AttributeNames": ["All"], "MessageAttributeNames": ["All"]}
        messages: list[dict[str, Any]] = []
        while received := self._call("ReceiveMessage", QueueUrl=queue_url, **wanted).get("Messages"):
            messages += received
            for message in received:
                self._call("DeleteMessage", QueueUrl=queue_url, ReceiptHandle=message["ReceiptHandle"])
        return messages

    def answer(self, request: Request) -> Reply:
        if not self._is_signed(request):
            return error(403, "SignatureDoesNotMatch", "The request signature we calculated does not match")
        return self.scripted(request) or self.forward(request.headers["X-Amz-Target"], request.json())

    def forward(self, target: str, parameters: object) -> Reply:
        headers = {
            "Content-Type": "application/x-amz-json-1.0",
            "X-Amz-Target": target,
            "Authorization": f"AWS4-HMAC-SHA256 Credential={KEY_ID}/20240101/{REGION}/sqs/aws4_request",
        }
        with self._lock:
            reply = self._moto.post("/", base_url=self.url, data=json.dumps(parameters), headers=headers)
        return Reply(reply.status_code, reply.data)

    def _call(self, action: str, **parameters: object) -> Any:
        reply = self.forward(f"AmazonSQS.{action}", parameters)
        assert reply.status == 200 and isinstance(reply.body, bytes), reply
        return json.loads(reply.body or b"{}")

    def _is_signed(self, request: Request) -> bool:
        given = _AUTHORIZATION.fullmatch(request.headers.get("Authorization", ""))
        if not given or given[1] not in self.secret_keys:
            return False
        signed = given[2].split(";")
        required = ["host", *(name.lower() for name in request.headers if name.lower().startswith("x-amz-"))]
        if (
            not set(required) <= set(signed)
            or request.headers.get("X-Amz-Security-Token") != self.session_token
        ):
            return False
        headers = {name: request.headers.get(name, "not sent") for name in signed}
        again = AWSRequest(request.method, self.url + request.path, headers, request.body)
        again.context["timestamp"] = request.headers["X-Amz-Date"]
        signer = SigV4Auth(Credentials(given[1], self.secret_keys[given[1]]), "sqs", REGION)
        text = signer.string_to_sign(again, signer.canonical_request(again))
        return bool(signer.signature(text, again) == given[3])
