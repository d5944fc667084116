import pytest

from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.model import AdapterId
from peerd.protocol.routes.adapter_names import check_announceable


def test_only_long_names_on_many_devices_are_too_much_for_a_record():
    def adapters(length):
        return tuple(AdapterId(str(index).zfill(length), "0" * 32) for index in range(limits.ADAPTERS))

    check_announceable(adapters(64), 4)
    check_announceable(adapters(16), 8)
    with pytest.raises(SetupError, match="shorter names"):
        check_announceable(adapters(64), 8)
