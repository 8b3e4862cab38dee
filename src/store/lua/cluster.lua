-- Goes first on a Cluster, so that the same scripts serve a batch of keys from many slots.
--
-- Redis lets a script reach any slot of its node, provided that it declares no key. So the keys
-- come at the end of ARGV, followed by their number, and by 1 if keys of other nodes are expected.

local lenient = table.remove(ARGV) == '1'
local KEYS = {}
for i = tonumber(table.remove(ARGV)), 1, -1 do
  KEYS[i] = table.remove(ARGV)
end

local node = redis
local redis = setmetatable({}, { __index = node })

-- Taking a key that has gone to another node for a missing one would hide its copy.
function redis.pcall(command, ...)
  local reply = node.pcall(command, ...)
  if type(reply) == 'table' and reply.err and string.find(reply.err, 'non local key', 1, true) then
    if lenient and (command == 'UNLINK' or command == 'PEXPIRE') then
      return 0
    end
    error(reply)
  end
  return reply
end

local function checked(...)
  local reply = redis.pcall(...)
  if type(reply) == 'table' and reply.err then
    error(reply)
  end
  return reply
end

local function each_key(command, ...)
  local replies, sum = {}, 0
  for i, key in ipairs({ ... }) do
    local reply = checked(command, key)
    replies[i] = type(reply) == 'table' and reply[1] or false
    sum = sum + (tonumber(reply) or 0)
  end
  return command == 'MGET' and replies or sum
end

-- One command still takes the keys of one slot only.
function redis.call(command, ...)
  if command == 'MGET' or command == 'UNLINK' or command == 'EXISTS' then
    return each_key(command, ...)
  end
  return checked(command, ...)
end

-- The node's configuration epoch, its slots, and those that are moving in or out.
function redis.slots()
  local pattern = ' myself,%S+ %S+ %d+ %d+ (%d+) %S+ ?([^\n]*)'
  local epoch, claim = string.match(node.call('CLUSTER', 'NODES'), pattern)
  return ' ' .. epoch .. '/' .. claim
end
