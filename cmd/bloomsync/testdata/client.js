// Uses bloomsync serve as a program written for RedisBloom would.
import assert from "node:assert";
import { createClient } from "redis";

async function use(options) {
  const client = createClient({ url: `redis://:${process.env.PASSWORD}@127.0.0.1:${process.env.PORT}`, name: "app", ...options });
  await client.connect();
  assert.equal(await client.bf.reserve("seen", 0.0001, 1000), "OK");
  await assert.rejects(client.bf.reserve("seen", 0.0001, 1000), /item exists/);
  assert.deepStrictEqual(await Promise.all([client.bf.add("seen", "é"), client.bf.add("seen", "é")]), [true, false]);
  assert.deepStrictEqual(await client.bf.mAdd("seen", ["é", "a"]), [false, true]);
  assert.deepStrictEqual(await client.bf.insert("seen", ["a", "b"], { NOCREATE: true }), [false, true]);
  assert.strictEqual(await client.bf.exists("seen", "b"), true);
  assert.deepStrictEqual(await client.bf.mExists("seen", ["a", "absent"]), [true, false]);
  const info = await client.bf.info("seen");
  assert.equal(info.Capacity ?? info.capacity, 1000);
  assert.deepEqual(await client.multi().bf.add("seen", "piped").expire("seen", 100).exec(), [1, 1]);
  assert.equal(await client.del("seen"), 1);
  await client.close();
}

for (const options of [{}, { RESP: 2 }, { RESP: 3 }]) await use(options);
