-- The journal's episodes. This follows journal.lua in one script, and episodes.py has the rules.
--
--   batch:ID    also holds e:NAME, an episode's state as JSON, and l:NAME, a list of its turns
--   waiting:ID  sorted set, in the order of its members: the agent, 1 for a guess or 0, the name
--   leased:ID   sorted set of the agent and the name, by the end of the lease or pause
--   agent:KEY   set while a service claims for that agent; grace:KEY, while no lease may lapse

local function load(batch_id, name)
  local stored = redis.call('HGET', prefix .. 'batch:' .. batch_id, 'e:' .. name)
  return stored and cjson.decode(stored)
end

local function save(batch_id, name, episode)
  redis.call('HSET', prefix .. 'batch:' .. batch_id, 'e:' .. name, cjson.encode(episode))
end

local function place(name, episode) return episode.agent .. (episode.guess and 1 or 0) .. name end

local function enqueue(batch_id, name, episode)
  episode.status = 'waiting'
  redis.call('ZADD', prefix .. 'waiting:' .. batch_id, 0, place(name, episode))
  save(batch_id, name, episode)
end

local function lease(batch_id, name, episode, ms)
  redis.call('ZADD', prefix .. 'leased:' .. batch_id, int(now + ms), episode.agent .. name)
end

local function of_attempt(batch_id, batch_attempt, name, attempt)
  if redis.call('HGET', prefix .. 'batch:' .. batch_id, 'attempt') ~= batch_attempt then return end
  local episode = is_open(batch_id) and load(batch_id, name)
  if episode and episode.attempt == attempt then return episode end
end

local function held(...)
  local episode = of_attempt(...)
  if episode and episode.status == 'held' then return episode end
end

-- Part of a commit. Returns the bytes that it freed.
function op.offer_and_drop()
  for _, offer in ipairs(options.offers) do
    local name, agent, guess = unpack(offer)
    local episode = load(id, name)
      or { agent = agent, guess = guess, status = 'waiting', attempt = 0, failures = 0, size = 0 }
    redis.call('ZREM', prefix .. 'waiting:' .. id, place(name, episode))
    episode.guess = episode.guess and guess
    if episode.status == 'waiting' then enqueue(id, name, episode) else save(id, name, episode) end
  end
  local freed = 0
  for _, name in ipairs(options.dropped) do
    local episode = load(id, name)
    if episode then
      redis.call('ZREM', prefix .. 'waiting:' .. id, place(name, episode))
      redis.call('ZREM', prefix .. 'leased:' .. id, episode.agent .. name)
      for blob in (get('l:' .. name) or ''):gmatch('%S+') do redis.call('HDEL', batch, blob) end
      redis.call('HDEL', batch, 'e:' .. name, 'l:' .. name)
      freed = freed + episode.size
    end
  end
  if #options.offers > 0 then notify('agents', '') end
  return freed
end

local function requeue(batch_id, agent, is_in_grace)
  local leased = prefix .. 'leased:' .. batch_id
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', leased, 0, int(now))) do
    local name = member:sub(#agent + 1)
    local episode = member:sub(1, #agent) == agent and load(batch_id, name)
    if episode and not (is_in_grace and episode.status == 'held') then
      redis.call('ZREM', leased, member)
      enqueue(batch_id, name, episode)
    end
  end
end

local function open_by_age()
  local ids, age = redis.call('ZRANGE', open, 0, -1), {}
  for _, each in ipairs(ids) do
    age[each] = tonumber(redis.call('HGET', prefix .. 'batch:' .. each, 'turn') or 0)
  end
  table.sort(ids, function(one, other) return age[one] < age[other] end)
  return ids
end

function op.claim_episodes()
  local agent, ms, lost, claimed = options.agent, options.episode_lease_ms, {}, {}
  for at, attempt in ipairs(options.held) do
    local episode = held(unpack(attempt))
    if episode then lease(attempt[1], attempt[3], episode, ms) else table.insert(lost, at - 1) end
  end
  local seen, grace = prefix .. 'agent:' .. agent, prefix .. 'grace:' .. agent
  if redis.call('EXISTS', seen) == 0 then redis.call('SET', grace, '', 'PX', int(ms)) end
  redis.call('SET', seen, '', 'PX', int(ms / 2))
  local ids = options.free > 0 and not is_at_maxmemory and open_by_age() or {}
  for _, batch_id in ipairs(ids) do requeue(batch_id, agent, redis.call('EXISTS', grace) == 1) end
  for guess = 0, 1 do
    for _, batch_id in ipairs(ids) do
      local waiting, first = prefix .. 'waiting:' .. batch_id, agent .. guess
      local members = redis.call('ZRANGEBYLEX', waiting, '[' .. first, '(' .. first .. '~',
        'LIMIT', 0, options.free - #claimed)
      for _, member in ipairs(members) do
        redis.call('ZREM', waiting, member)
        local name = member:sub(#first + 1)
        local episode = load(batch_id, name)
        if episode then
          episode.status, episode.attempt = 'held', episode.attempt + 1
          save(batch_id, name, episode)
          lease(batch_id, name, episode, ms)
          local batch_attempt = redis.call('HGET', prefix .. 'batch:' .. batch_id, 'attempt')
          table.insert(claimed, { batch_id, batch_attempt, name, episode.attempt })
        end
      end
    end
  end
  return { claimed, lost }
end

function op.find_turn()
  local episode = held(unpack(options.episode))
  if not episode then return false end
  return { get(options.blob), episode.guess and 1 or 0 }
end

function op.put_turn()
  local episode, name = held(unpack(options.episode)), options.episode[3]
  if not episode then return false end
  local first = get(options.blob)
  if first then return { first } end
  if episode.size + #ARGV[3] > options.max_bytes then return 'full' end
  if is_at_maxmemory then return 'maxmemory' end
  redis.call('HSET', batch, options.blob, ARGV[3],
    'l:' .. name, (get('l:' .. name) or '') .. ' ' .. options.blob)
  episode.size = episode.size + #ARGV[3]
  save(id, name, episode)
  grow(#ARGV[3])
  return {}
end

function op.end_episode()
  local episode, name = of_attempt(unpack(options.episode)), options.episode[3]
  if episode and episode.status == 'done' then return 1 end
  if not (episode and episode.status == 'held') then return false end
  local pause_ms = options.pauses_ms[episode.failures + 1]
  if pause_ms then
    episode.status, episode.failures = 'paused', episode.failures + 1
    lease(id, name, episode, pause_ms)
  else
    episode.status = 'done'
    redis.call('ZREM', prefix .. 'leased:' .. id, episode.agent .. name)
    grow(append('results', 3, 1))
    notify('owner')
  end
  save(id, name, episode)
  return 1
end
