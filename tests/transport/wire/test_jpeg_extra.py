"""A client that only receives JPEG must not be sent to install torch."""

import sys

import pytest

import tempoact
from tempoact.transport.wire import jpeg


def test_decoding_without_simplejpeg_names_the_small_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(tempoact.Error, match=r"its 'jpeg' extra \[missing_extra"):
        jpeg.decompress({}, [])
