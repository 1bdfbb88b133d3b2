"""What a message quotes of its user's text stays short, and stays text."""

import pytest
from grpclib import GRPCError
from modal_proto import api_pb2

from support.wire import control


def test_a_long_name_leaves_room_for_the_advice(daemon):
    creation = api_pb2.OBJECT_CREATION_TYPE_CREATE_IF_MISSING
    with pytest.raises(GRPCError) as refusal:
        control(daemon, "AppGetOrCreate", app_name="é" * 5000, object_creation_type=creation)
    assert refusal.value.message.startswith(f'Invalid App name "{"é" * 200}"…: use 1 to 64')


def test_a_long_refusal_is_cut(daemon):
    with pytest.raises(GRPCError) as refusal:
        control(daemon, "SecretGetOrCreate", required_keys=["K" * 5000])
    assert refusal.value.message == "Secret is missing key(s): ".ljust(2500, "K") + "…"


def test_an_error_on_stderr_spells_escapes_out(daemon):
    result = daemon.cli("kill", "sb-\x1b[2J", "--reason", "preempted", check=False)
    assert result.err == "sandlot: error: Sandbox with ID 'sb-\\u{1b}[2J' not found.\n"
