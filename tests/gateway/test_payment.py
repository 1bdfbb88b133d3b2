"""--gateway-price, with the public client of the Machine Payments Protocol."""

import asyncio
import dataclasses
import json

import mpp
import pytest
import requests
from mpp.client import Mpp
from mpp.methods.tempo.schemas import charge
from mpp.runtime import ClientMethod

from support import BUSYBOX
from support.gateway import error_of

PRICE = ("--gateway-price", "0.0125")


@pytest.mark.parametrize("credentials", ["url", "bearer"])
def test_pympp_pays_each_call_and_gets_a_receipt(host, credentials):
    daemon, amounts = host.serve(*PRICE), []
    url, headers = daemon.variables["SANDLOT_GATEWAY_URL"], {}
    if credentials == "bearer":
        url = daemon.url
        headers = {"Authorization": f"Bearer {daemon.variables['MODAL_TOKEN_SECRET']}"}

    async def pay(offer) -> str:
        amounts.append(int(offer.challenge.request["amount"]))
        return mpp.Credential(
            offer.challenge.to_echo(), {"type": "hash", "hash": "0x1"}
        ).to_authorization()

    async def calls():
        async with Mpp(methods=[ClientMethod(method=charge, create_credential=pay)]) as client:

            async def post(route, **body):
                return await client.fetch(
                    f"{url}/sandbox/{route}", method="POST", json=body, headers=headers
                )

            created = await post("create", image=BUSYBOX)
            return created, await post("exec", **created.json(), command="echo paid")

    replies = asyncio.run(calls())
    assert replies[1].json()["stdout"] == "paid\n"
    assert amounts == [12_500, 12_500]
    receipts = [mpp.Receipt.from_payment_receipt(it.headers["Payment-Receipt"]) for it in replies]
    assert len({receipt.reference for receipt in receipts}) == 2


class Caller:
    def __init__(self, daemon):
        self.url = daemon.variables["SANDLOT_GATEWAY_URL"] + "/sandbox/"

    def post(self, route="create", credential=None, **body) -> requests.Response:
        headers = {"Authorization": credential} if credential else {}
        return requests.post(self.url + route, json=body, headers=headers)

    def credential(self, route="create", altered=None, **body) -> str:
        reply = self.post(route, **body)
        assert error_of(reply, 402)["code"] == "payment_required"
        echo = mpp.Challenge.from_www_authenticate(reply.headers["WWW-Authenticate"]).to_echo()
        echo = dataclasses.replace(echo, **altered or {})
        return mpp.Credential(echo, {"type": "hash", "hash": "0x1"}).to_authorization()

    def refusal(self, *arguments, **body) -> str:
        reply = self.post(*arguments, **body)
        assert "Payment-Receipt" not in reply.headers
        assert mpp.Challenge.from_www_authenticate(reply.headers["WWW-Authenticate"])
        return error_of(reply, 402)["code"]


def test_a_credential_pays_once_for_its_own_request_until_it_expires(host):
    daemon = host.serve(*PRICE)
    caller, body = Caller(daemon), {"image": BUSYBOX}
    credential, late = caller.credential(**body), caller.credential(**body)
    assert caller.refusal("create", credential, **body, timeout=60) == "invalid_challenge"
    assert caller.refusal("status", credential, **body) == "invalid_challenge"
    for altered in ({"request": "e30"}, {"expires": "2999-01-01T00:00:00Z"}, {"id": "other"}):
        forged = caller.credential(altered=altered, **body)
        assert caller.refusal("create", forged, **body) == "invalid_challenge"
    for malformed in ("Payment !", "Payment e30", credential[:-9]):
        assert caller.refusal("create", malformed, **body) == "malformed_credential"
    assert "sb-" not in daemon.cli("ps").out

    assert caller.post("create", credential, **body).status_code == 200
    assert caller.refusal("create", credential, **body) == "invalid_challenge"
    daemon.advance("301s")
    assert caller.refusal("create", late, **body) == "payment_expired"


def test_the_token_is_checked_first_and_the_document_is_free(host):
    daemon = host.serve(*PRICE)
    assert requests.post(f"{daemon.url}/sandbox/create").status_code == 401
    url = daemon.variables["SANDLOT_GATEWAY_URL"]
    assert requests.get(f"{url}/openapi.json").status_code == 200
    assert requests.get(f"{url}/sandbox/create").status_code == 405


def test_the_report_totals_what_was_paid_even_for_a_call_that_failed(host):
    script = """
        import mpp, os, requests
        url = os.environ["SANDLOT_GATEWAY_URL"] + "/sandbox/status"
        for pays in (True, False, True, True):
            offer = requests.post(url).headers["WWW-Authenticate"]
            echo = mpp.Challenge.from_www_authenticate(offer).to_echo()
            credential = mpp.Credential(echo, {"type": "hash"}).to_authorization()
            if pays:
                assert requests.post(url, headers={"Authorization": credential}).status_code == 400
    """
    report = host.folder / "report.json"
    host.run_python(script, "--report", report, env={"SANDLOT_GATEWAY_PRICE": "$0.10"})
    spend = {"price_usd": 0.1, "paid_calls": 3, "spent_usd": 0.3}
    assert json.loads(report.read_text())["gateway"] == spend


@pytest.mark.parametrize("price", ["0", "0.0000001", "1,5", "1e3", "free", "1000001"])
def test_a_bad_price_is_refused(new_host, price):
    result = new_host(busybox=False).cli("run", "--gateway-price", price, "--", "true", check=False)
    assert result.code != 0 and "write a price in dollars" in result.err
