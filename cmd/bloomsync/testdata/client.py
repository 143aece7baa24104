"""Uses bloomsync serve as a program written for RedisBloom would."""
import os

import redis

for options in [{}] + ([{"protocol": 2}, {"protocol": 3}] if redis.VERSION[0] >= 5 else []):
    client = redis.Redis(port=int(os.environ["PORT"]), host="127.0.0.1", password=os.environ["PASSWORD"], client_name="app", **options)
    bloom = client.bf()
    assert bloom.create("seen", 0.0001, 1000)
    try:
        bloom.create("seen", 0.0001, 1000)
        raise AssertionError("reserved twice")
    except redis.ResponseError as error:
        assert "item exists" in str(error), error
    assert bloom.add("seen", "é") and not bloom.add("seen", "é")
    assert bloom.madd("seen", "é", b"\x00\r\n", 7) == [0, 1, 1]
    assert bloom.insert("seen", ["7", "new"], noCreate=True) == [0, 1]
    assert bloom.exists("seen", "new") and bloom.mexists("seen", b"\x00\r\n", "absent") == [1, 0]
    info = bloom.info("seen")
    assert (info[b"Capacity"] if isinstance(info, dict) else info.capacity) == 1000, info
    pipeline = client.pipeline()  # MULTI and EXEC
    pipeline.execute_command("BF.ADD", "seen", "piped").expire("seen", 100)
    assert pipeline.execute() == [1, True]
    assert client.ping() and client.exists("seen") == 1 and client.delete("seen") == 1
