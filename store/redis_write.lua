-- Carries out one write at most once. KEYS are the key and the writer's receipt,
-- which holds the number and the outcome of that writer's last write.
-- Returns {outcome, value}, where outcome is exists, absent or why the write was refused.
local key, receipt = KEYS[1], KEYS[2]
local repeated, number, receipt_ms, key_ms, op, operand, argument = unpack(ARGV)

local last = redis.call('HMGET', receipt, 'number', 'outcome', 'value')
if last[1] and tonumber(last[1]) >= tonumber(number) then
  return {last[2], last[3]} -- a repeat, or a late copy that nobody waits for
end
-- A writer has a receipt before it writes. If the server has since evicted or lost
-- it, the first try may have been carried out, and a second could double its effect.
if repeated == '1' and not last[1] and op ~= 'begin' then
  return {'unknown', ''}
end

local function read()
  local newest = redis.call('XRANGE', key, '-', '+', 'COUNT', 1)[1]
  return newest and newest[2][2]
end

local function write(value)
  redis.call('XADD', key, 'MAXLEN', 1, '*', 'value', value)
  if key_ms == '0' then
    redis.call('PERSIST', key) -- XADD keeps the expiry that an earlier writer gave
  else
    redis.call('PEXPIRE', key, key_ms)
  end
end

local outcome, value = 'exists', ''
if op == 'set' then
  write(operand)
elseif op == 'append' then
  local joined = (read() or '') .. operand
  if #joined > tonumber(argument) then outcome = 'too large' else write(joined) end
elseif op == 'delete' then
  if redis.call('DEL', key) == 0 then outcome = 'absent' end
elseif op == 'add' then
  -- Lua's numbers have 53 bits, so Redis adds, in a spare field.
  redis.call('HSET', receipt, 'sum', read() or '0')
  local sum = redis.pcall('HINCRBY', receipt, 'sum', operand)
  if type(sum) == 'number' then
    value = redis.call('HGET', receipt, 'sum')
    write(value)
  elseif string.find(sum.err, 'overflow') then
    outcome = 'overflow'
  elseif string.find(sum.err, 'not an integer') then
    outcome = 'not a number'
  else
    redis.call('PEXPIRE', receipt, receipt_ms)
    return sum
  end
  redis.call('HDEL', receipt, 'sum')
elseif op == 'compare' then
  local old = read()
  if (old or '') == argument then
    write(operand)
    value = operand
  elseif old then
    value = old
  else
    outcome = 'absent'
  end
end

redis.call('HSET', receipt, 'number', number, 'outcome', outcome, 'value', value)
redis.call('PEXPIRE', receipt, receipt_ms)
return {outcome, value}
