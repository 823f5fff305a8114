-- The Redis journal. A call is atomic: KEYS[1] is the namespace's prefix, ARGV[1] names the
-- operation, ARGV[2] holds its options as JSON, and the rest are its binary arguments.
--
--   batch:ID    hash of the state, and of the blobs, whose names hold a colon
--   LOG:ID      stream, for each of the five logs; entry N has the id N-1
--   tests:SHA   a test set
--   open        sorted set of open batches, by the end of their lease
--   expiry      sorted set of ended batches and idle test sets, by when they expire
--   spare       the part of those that may go sooner, oldest first
--   charges     hash of the bytes that each counts for, and their total as `used`
--   users       hash of how many open batches name each test set

local prefix, options = KEYS[1], cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local id = options.id or ''
local batch = prefix .. 'batch:' .. id
local open, expiry, spare = prefix .. 'open', prefix .. 'expiry', prefix .. 'spare'
local charges, users = prefix .. 'charges', prefix .. 'users'
-- The kinds of key that a batch has beside its hash: its logs, and its queues of episodes.
local KINDS = { 'events', 'groups', 'asks', 'answers', 'results', 'waiting', 'leased' }
local READS = { state = true, open_batches = true, read = true, find_turn = true }
local op = {}

-- Lua prints a large number with an exponent, which Redis does not read as an integer.
local function int(number) return string.format('%d', number) end

local function get(field) return redis.call('HGET', batch, field) end

local function state()
  return redis.call('HMGET', batch, 'format', 'attempt', 'digest', 'status', 'error',
    'header', 'tally', 'groups', 'asks')
end

local function is_open(name) return redis.call('ZSCORE', open, name) ~= false end

local function holds(name, attempt, fence)
  local held = redis.call('HMGET', prefix .. 'batch:' .. name, 'attempt', 'fence')
  return held[1] == attempt and tonumber(held[2]) == fence
end

-- The write has taken effect by now, so this must not fail. Readers and owners also poll.
local function notify(audience, topic)
  redis.pcall('PUBLISH', prefix .. 'news',
    options.replica .. ' ' .. audience .. ' ' .. (topic or id))
end

local function used() return tonumber(redis.call('HGET', charges, 'used') or 0) end

local function charge(item, size)
  local before = tonumber(redis.call('HGET', charges, item) or 0)
  if size ~= before then
    redis.call('HINCRBY', charges, 'used', int(size - before))
    redis.call('HSET', charges, item, int(size))
  end
end

local function grow(bytes)
  local size = redis.call('HINCRBY', batch, 'size', int(bytes))
  charge('batch:' .. id, math.max(size, tonumber(get('reserved'))))
  return size
end

local function keys_of(item)
  local keys, name = { prefix .. item }, item:match('^batch:(.*)')
  for _, kind in ipairs(name and KINDS or {}) do
    table.insert(keys, prefix .. kind .. ':' .. name)
  end
  return keys
end

local function drop(item)
  redis.call('UNLINK', unpack(keys_of(item)))
  charge(item, 0)
  redis.call('HDEL', charges, item)
  redis.call('ZREM', expiry, item)
  redis.call('ZREM', spare, item)
end

local function make_room(size)
  while used() + size > options.max_bytes do
    local oldest = redis.call('ZRANGE', spare, 0, 0)[1]
    if not oldest then return false end
    drop(oldest)
  end
  return true
end

-- The sum of what the stored batches were submitted with, and of the test sets.
local function inputs()
  local all, sum = redis.call('HGETALL', charges), 0
  for at = 1, #all, 2 do
    if all[at]:find('^tests:') then sum = sum + tonumber(all[at + 1]) end
    if all[at]:find('^batch:') then
      sum = sum + tonumber(redis.call('HGET', prefix .. all[at], 'submitted_size') or 0)
    end
  end
  return sum
end

local function has_room_for_input(size)
  return make_room(size) or inputs() + size <= options.max_bytes
end

local function is_oldest()
  local mine = tonumber(get('turn'))
  for _, item in ipairs(redis.call('HKEYS', charges)) do
    if item:find('^batch:') and tonumber(redis.call('HGET', prefix .. item, 'turn') or 0) < mine then
      return false
    end
  end
  return true
end

-- Redis holds a script to `maxmemory` only at its first write. So this asks with a write that
-- changes nothing, and then makes one that is always allowed. After that, leases can be renewed and
-- batches ended and deleted, while the operations that store data refuse by themselves.
local function check_memory()
  local reply = redis.pcall('SET', prefix .. 'nothing', '', 'XX')
  redis.call('DEL', prefix .. 'nothing')
  if not (type(reply) == 'table' and reply.err and reply.err:find('OOM')) then return false end
  for _, item in ipairs(redis.call('ZRANGE', spare, 0, 999)) do drop(item) end
  return true
end

local is_at_maxmemory = not READS[ARGV[1]] and check_memory()

-- Redis expires the keys too, so that a namespace empties after its last replica has gone.
local function retire(item, is_spare)
  local at = int(now + options.retention_ms)
  redis.call('ZADD', expiry, at, item)
  for _, key in ipairs(keys_of(item)) do redis.call('PEXPIREAT', key, at) end
  if is_spare then redis.call('ZADD', spare, int(now), item) end
end

local function use_test_sets(hashes)
  for _, sha in ipairs(hashes) do
    redis.call('HINCRBY', users, sha, 1)
    redis.call('PERSIST', prefix .. 'tests:' .. sha)
    redis.call('ZREM', expiry, 'tests:' .. sha)
    redis.call('ZREM', spare, 'tests:' .. sha)
  end
end

local function leave_test_sets(hashes)
  for _, sha in ipairs(hashes) do
    if redis.call('HINCRBY', users, sha, -1) <= 0 then
      redis.call('HDEL', users, sha)
      retire('tests:' .. sha, true)
    end
  end
end

local function finish(status, reason)
  redis.call('HSET', batch, 'status', status, 'error', reason)
  redis.call('ZREM', open, id)
  charge('batch:' .. id, tonumber(get('size')))
  retire('batch:' .. id, status == 'cancelled')
  leave_test_sets(cjson.decode(get('test_sets') or '[]'))
end

local function append(log, first, count)
  local bytes = 0
  for at = first, first + count - 1 do
    local position = redis.call('HINCRBY', batch, log, 1)
    redis.call('XADD', prefix .. log .. ':' .. id, int(position) .. '-1', 'v', ARGV[at])
    bytes = bytes + #ARGV[at]
  end
  return bytes
end

-- Arguments: header, totals (the field `tally`), then the name and value of each blob.
function op.accept()
  if get('attempt') then return { 'ok', state() } end
  if is_at_maxmemory then return { 'maxmemory', {} } end
  local missing, size = {}, 0
  for _, sha in ipairs(options.test_sets) do
    if redis.call('EXISTS', prefix .. 'tests:' .. sha) == 0 then table.insert(missing, sha) end
  end
  if #missing > 0 then return { 'missing', missing } end
  if redis.call('ZCARD', open) >= options.max_open then return { 'too_many', {} } end
  for at = 6, #ARGV, 2 do size = size + #ARGV[at] end
  drop('batch:' .. id)
  use_test_sets(options.test_sets)
  if not has_room_for_input(size) then
    leave_test_sets(options.test_sets)
    return { 'no_room', {} }
  end
  redis.call('HSET', batch, 'format', options.format, 'attempt', options.attempt,
    'digest', options.digest, 'status', 'queued', 'header', ARGV[3], 'tally', ARGV[4],
    'reserved', 0, 'to_reserve', int(options.reserved), 'submitted_size', int(size),
    'turn', int(clock[1] * 1000000 + clock[2]), 'test_sets', cjson.encode(options.test_sets),
    'events', 0, 'groups', 0, 'asks', 0, 'fence', 0)
  for at = 5, #ARGV, 2 do redis.call('HSET', batch, ARGV[at], ARGV[at + 1]) end
  redis.call('ZADD', open, 0, id)
  grow(size)
  return { 'ok', state() }
end

function op.reserve()
  if not (is_open(id) and holds(id, options.attempt, options.fence)) then return false end
  local wanted = get('to_reserve')
  if not wanted then return 1 end
  local more = math.max(0, tonumber(wanted) - tonumber(get('size')))
  if not (make_room(more) or is_oldest()) then return 0 end
  redis.call('HSET', batch, 'reserved', wanted)
  redis.call('HDEL', batch, 'to_reserve')
  grow(0)
  return 1
end

op.state = state

function op.open_batches() return redis.call('ZRANGE', open, 0, -1) end

function op.read()
  local entries = redis.call('XRANGE', prefix .. options.log .. ':' .. id,
    int(options.after + 1), '+', 'COUNT', options.limit)
  local is_due = tonumber(get(options.log) or 0) > options.after
  if is_due and not (entries[1] and entries[1][1] == int(options.after + 1) .. '-1') then
    -- Redis has evicted the log. The rest goes too, so that the batch can be submitted again.
    redis.call('UNLINK', prefix .. options.log .. ':' .. id)
    if is_open(id) then finish('failed', '') end
    drop('batch:' .. id)
  end
  for at, entry in ipairs(entries) do entries[at] = entry[2][2] end
  return { state(), entries }
end

function op.claim()
  local leased_until = redis.call('ZSCORE', open, id)
  if not leased_until or tonumber(leased_until) > now then return false end
  local format = get('format')
  if not format then
    -- Evicted by Redis itself, or deleted by hand.
    redis.call('ZREM', open, id)
    drop('batch:' .. id)
  end
  if not format or tonumber(format) > options.format then return false end
  -- The new owner writes in its own format, which an older replica must not misread.
  redis.call('HSET', batch, 'format', options.format)
  redis.call('ZADD', open, int(now + options.lease_ms), id)
  return { get('attempt'), redis.call('HINCRBY', batch, 'fence', 1), tonumber(get('events')) }
end

function op.renew_leases()
  local lost = {}
  for _, lease in ipairs(options.leases) do
    if is_open(lease[1]) and holds(unpack(lease)) then
      redis.call('ZADD', open, int(now + options.lease_ms), lease[1])
    else
      table.insert(lost, lease[1])
    end
  end
  for _, item in ipairs(redis.call('ZRANGEBYSCORE', expiry, 0, int(now), 'LIMIT', 0, 1000)) do
    drop(item)
  end
  make_room(0)
  return { lost, redis.call('ZRANGEBYSCORE', open, 0, int(now)), used() }
end

function op.release()
  if holds(id, options.attempt, options.fence) then redis.call('ZADD', open, 'XX', 0, id) end
end

-- Arguments: totals, events, the groups, the asks, the blobs' names and values, the deleted names.
function op.commit()
  if get('attempt') ~= options.attempt then return false end
  local commits = tonumber(get('events'))
  if options.number > commits + 1 then
    -- Redis has lost writes that it acknowledged, and readers may hold groups from them. Under a
    -- new attempt they start again, and the next owner carries on from what is left.
    redis.call('HSET', batch, 'attempt', options.attempt .. '+')
    redis.call('ZADD', open, 'XX', 0, id)
    return false
  end
  if not holds(id, options.attempt, options.fence) then return false end
  if options.number <= commits then return tonumber(get('size')) end
  if not is_open(id) then return false end
  if is_at_maxmemory then
    redis.call('HSET', batch, 'error', options.maxmemory_error)
    return 'maxmemory'
  end

  local asks = 5 + options.groups
  local blobs = asks + options.asks
  local deleted = blobs + 2 * options.blobs
  local bytes = append('events', 4, 1) + append('groups', 5, options.groups)
    + append('asks', asks, options.asks)
  for at = blobs, deleted - 1, 2 do
    bytes = bytes + #ARGV[at + 1] - redis.call('HSTRLEN', batch, ARGV[at])
    redis.call('HSET', batch, ARGV[at], ARGV[at + 1])
  end
  for at = deleted, #ARGV do
    bytes = bytes - redis.call('HSTRLEN', batch, ARGV[at])
    redis.call('HDEL', batch, ARGV[at])
  end
  redis.call('HSET', batch, 'tally', ARGV[3], 'status', options.status, 'error', '')
  local size = grow(bytes - op.offer_and_drop())
  if options.status == 'completed' then finish('completed', '') end
  if options.notify then notify('readers') end
  return size
end

function op.fail()
  if is_open(id) and holds(id, options.attempt, options.fence) then
    finish('failed', options.error)
    notify('readers')
  end
end

function op.cancel()
  local format = get('format')
  if format and tonumber(format) <= options.format and is_open(id) then
    finish('cancelled', options.error)
    notify('owner')
    notify('readers')
  end
end

function op.answer()
  if get('attempt') ~= options.attempt then return false end
  if is_open(id) then
    grow(append('answers', 3, 1))
    notify('owner')
  end
  return 1
end

function op.mark_delivered()
  if get('attempt') ~= options.attempt then return false end
  if not is_open(id) then redis.call('ZADD', spare, 'NX', int(now), 'batch:' .. id) end
  return 1
end

function op.give_up_unread()
  for _, item in ipairs(redis.call('ZRANGE', expiry, 0, -1)) do
    if item:find('^batch:') then redis.call('ZADD', spare, 'NX', int(now), item) end
  end
end

function op.put_test_set()
  local item = 'tests:' .. options.sha256
  if redis.call('EXISTS', prefix .. item) == 0 then
    if is_at_maxmemory then return 'maxmemory' end
    drop(item)
    if not has_room_for_input(#ARGV[3]) then return false end
    redis.call('SET', prefix .. item, ARGV[3])
    charge(item, #ARGV[3])
  end
  redis.call('ZREM', spare, item)
  if redis.call('HEXISTS', users, options.sha256) == 0 then retire(item, false) end
  return 1
end
