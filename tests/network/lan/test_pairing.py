import pytest
import trio

from peerd.network.lan.notices import Answer, Knock, Receipt, seal
from peerd.network.lan.pairing import approve, await_approval
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, SetupError, Unreachable
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import Invite
from tests.network.lan.air import start_board, until

HOME, OFFICE = (Invite(bytes([n]) * 32, Contact("member", (Address("192.0.2.1", n),))) for n in (1, 2))


def start(nursery, function, *arguments):
    """The list that gets its result or its error."""

    async def run():
        try:
            outcome.append(await function(*arguments))
        except (SetupError, Unreachable) as error:
            outcome.append(error)

    outcome = []
    nursery.start_soon(run)
    return outcome


async def test_each_waiting_machine_gets_the_invite_of_the_swarm_that_approved_its_code(air, nursery):
    codes = {"a": "K7QM-4XPD", "b": "K7ZZ-0000", "c": "99QM-4XPD"}  # the first two share their label
    got = {
        name: start(nursery, await_approval, await start_board(nursery), code, name)
        for name, code in codes.items()
    }
    home, office = await start_board(nursery), await start_board(nursery)
    await until(lambda: len(home.read(Knock)) == 3)
    assert await approve(home, codes["b"], HOME) == "b"
    assert await approve(office, codes["a"], OFFICE) == "a"
    await until(lambda: got["a"] and got["b"])
    assert got == {"a": [OFFICE], "b": [HOME], "c": []}
    assert [knock.refused for knock in home.read(Knock) if knock.label == "99"] == [b""]
    assert not any(secret in said for said in air.said for secret in (HOME.key, OFFICE.key, b"4XPD"))


async def test_a_wrong_code_gives_no_invite_and_the_last_one_voids_the_code(air, nursery):
    got = start(nursery, await_approval, await start_board(nursery), "K7QM-4XPD", "new")
    member = await start_board(nursery)
    for _ in range(limits.PAIRING_GUESSES - 1):
        with pytest.raises(InvalidRequest, match="not the code"):
            await approve(member, "K7QM-4XPE", HOME)
    assert not got
    start(nursery, approve, member, "K7QM-4XPE", HOME)
    [error] = await until(lambda: got)
    assert isinstance(error, SetupError) and "5 times" in str(error)


async def test_a_damaged_answer_costs_one_try(air, nursery):
    got = start(nursery, await_approval, await start_board(nursery), "K7QM-4XPD", "new")
    member = await start_board(nursery)
    [knock] = await until(lambda: member.read(Knock))
    with member.posting(Answer(knock.message, b"B?", seal(OFFICE, bytes(32), b"invite"))):
        await until(lambda: any(knock.refused == b"B?" for knock in member.read(Knock)))
    assert await approve(member, "K7QM-4XPD", HOME) == "new"
    assert await until(lambda: got) == [HOME]


async def test_one_approval_answers_few_knocks_and_takes_no_receipt_without_the_code(
    air, nursery, mock_clock
):
    member, others = await start_board(nursery), await start_board(nursery)
    many = 2 * limits.PAIRING_GUESSES
    for _ in range(many):
        start(nursery, await_approval, others, "K700-0000", "other")
    await until(lambda: len(member.read(Knock)) == many)
    with pytest.raises(InvalidRequest):
        await approve(member, "K7QM-4XPD", HOME)
    assert sum(b"answer/1" in said for said in air.said) <= limits.PAIRING_GUESSES

    knock = Knock("22", member.read(Knock)[0].message)
    with others.posting(knock):
        await until(lambda: not others.read(Answer))
        outcome = start(nursery, approve, member, "22QM-4XPD", HOME)
        [answer] = await until(lambda: [each for each in others.read(Answer) if each.to == knock.message])
        with others.posting(Receipt(answer.message, seal("other", bytes(32), b"receipt"))):
            await until(lambda: member.read(Receipt))
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(limits.PAIRING_SECONDS)
            assert "did not answer" in str(*await until(lambda: outcome))


async def test_a_code_that_nobody_shows_names_the_other_way_in(air, nursery, mock_clock):
    outcome = start(nursery, approve, await start_board(nursery), "K7QM-4XPD", HOME)
    await trio.testing.wait_all_tasks_blocked()
    mock_clock.jump(limits.PAIRING_SECONDS)
    [error] = await until(lambda: outcome)
    assert "no machine that shows that code" in error.message and "--join" in error.message
