package tcp

// suspend takes the link down for cause, which is nil if it was never up, and has it connected. The caller holds its lock.
func (l *Link) suspend(cause error) {
	if l.up {
		l.takeDown()
	}
	if connections := l.connections; l.connecting <= connections {
		l.connecting = connections + 1
		l.node.spawn(func() { l.node.connect(l, connections, cause) })
	}
}

// takeDown stops the writing, and the trimming of the backlog.
func (l *Link) takeDown() {
	l.up = false
	l.socket.interrupt()
}
