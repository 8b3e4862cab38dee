-- Before a commit: removes the keys' marks, so that whoever watches them fails at EXEC.

end_watches()
