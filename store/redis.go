package store

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"net/url"
	"os"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// receiptLifetime is how long Redis remembers a write.
	receiptLifetime = 10 * time.Minute
	// A write starts only with a receipt that is younger than receiptMargin, and is
	// repeated for no longer than that, so the receipt does not expire meanwhile.
	receiptMargin = receiptLifetime * 2 / 5
)

//go:embed redis_write.lua
var writeSource string

var (
	writeScript = redis.NewScript(writeSource)

	errForeignKey = errors.New("the Redis key holds something that lccl did not write")
	errNoReceipt  = errors.New("the connection broke and the server has lost or evicted keys, " +
		"so the write may or may not have happened")
)

// A redisDriver keeps each value as the only entry of a stream. A blocking read
// from a stream's beginning is then exactly Get, and has no wake-up to miss.
type redisDriver struct {
	pool[redisConn]
	place  *redisLocation
	prefix string

	mu      sync.Mutex
	writers []*redisWriter // those not in use
}

// A redisWriter makes one write at a time and numbers them, so that the script can recognize a repeat.
type redisWriter struct {
	receipt string
	writes  int64
	renewed time.Time // when the last write that Redis confirmed was first sent
}

func (l *redisLocation) open(ctx context.Context) (driver, error) {
	d := &redisDriver{
		pool:   newPool(l.connect),
		prefix: "lccl:1:" + url.QueryEscape(l.namespace) + ":",
		place:  l,
	}
	return d, d.persist(ctx, func(context.Context, *redis.Client) error { return nil })
}

func (d *redisDriver) do(ctx context.Context, r request) (e entry, err error) {
	key := d.prefix + "key:" + r.key
	switch r.op {
	case opGet, opWait:
		err = d.persist(ctx, func(ctx context.Context, client *redis.Client) (err error) {
			e, err = awaitStream(ctx, client, key, d.place.silence()/2)
			return err
		})
	case opCheck:
		err = d.persist(ctx, func(ctx context.Context, client *redis.Client) error {
			count, err := client.Exists(ctx, key).Result()
			e.exists = count == 1
			return err
		})
	default:
		e, err = d.write(ctx, key, r)
	}
	return e, err
}

// persist runs commands, again on a new connection whenever one is lost, until Redis has been away for too long.
func (d *redisDriver) persist(ctx context.Context, commands func(context.Context, *redis.Client) error) error {
	giveUpAt := time.Now().Add(d.place.patience)
	var lost error // the last failure that was not giveUpAt's doing
	err := retry(ctx, func(err error) bool {
		if !isTransient(err) || !time.Now().Before(giveUpAt) {
			return false
		}
		lost = err
		d.dropIdle() // they have probably gone too, and finding that out could take long for each
		return true
	}, func() error {
		connecting, cancel := context.WithDeadline(ctx, giveUpAt)
		defer cancel()
		return d.with(connecting, func(conn redisConn) error {
			err := conn.run(ctx, func(ctx context.Context) error { return commands(ctx, conn.client) })
			if giveUpAt = time.Now().Add(d.place.patience); errors.Is(err, os.ErrDeadlineExceeded) {
				giveUpAt = giveUpAt.Add(-d.place.silence())
			}
			return err
		})
	})
	if err != nil && ctx.Err() == nil && !time.Now().Before(giveUpAt) {
		return fmt.Errorf("the server has been unavailable for %v: %w", d.place.patience, cmp.Or(lost, err))
	}
	return err
}

// awaitStream blocks in the server for one interval at a time. In an endless
// block, a server that has stopped would look like a key that has not come.
func awaitStream(ctx context.Context, client *redis.Client, key string, interval time.Duration) (entry, error) {
	read := &redis.XReadArgs{Streams: []string{key, "0"}, Count: 1, Block: interval}
	streams, err := client.XRead(ctx, read).Result()
	for errors.Is(err, redis.Nil) {
		streams, err = client.XRead(ctx, read).Result()
	}
	if err != nil {
		return entry{}, err
	}
	if len(streams) != 1 || len(streams[0].Messages) != 1 {
		return entry{}, errForeignKey
	}
	value, ok := streams[0].Messages[0].Values["value"].(string)
	if !ok || len(value) > MaxValueSize {
		return entry{}, errForeignKey
	}
	return entry{[]byte(value), true}, nil
}

func (d *redisDriver) write(ctx context.Context, key string, r request) (entry, error) {
	w := d.takeWriter()
	defer d.returnWriter(w)
	if time.Since(w.renewed) > receiptMargin {
		if _, err := d.runScript(ctx, w, key, 0, "begin"); err != nil { // writes only the receipt
			return entry{}, err
		}
	}
	// A server that is short of memory evicts keys that expire, so a user's do not unless asked to.
	lifetime := d.place.lifetime
	if isMeetingKey(r.key) {
		lifetime = cmp.Or(lifetime, meetingLifetime)
	}
	switch r.op {
	case opSet:
		return d.runScript(ctx, w, key, lifetime, "set", r.value)
	case opAppend:
		return d.runScript(ctx, w, key, lifetime, "append", r.value, MaxValueSize)
	case opAdd:
		return d.runScript(ctx, w, key, lifetime, "add", r.delta)
	case opCompareAndSet:
		return d.runScript(ctx, w, key, lifetime, "compare", r.value, r.expected)
	default:
		return d.runScript(ctx, w, key, lifetime, "delete")
	}
}

// runScript makes w's next write. A lifetime of 0 is for ever.
func (d *redisDriver) runScript(
	ctx context.Context, w *redisWriter, key string, lifetime time.Duration, operation ...any,
) (entry, error) {
	w.writes++
	var outcome []string
	start, repeated := time.Now(), false
	err := d.persist(ctx, func(ctx context.Context, client *redis.Client) (err error) {
		if time.Since(start) > receiptMargin {
			return fmt.Errorf("the server has not confirmed the write in %v", receiptMargin)
		}
		args := append([]any{repeated, w.writes, receiptLifetime.Milliseconds(), lifetime.Milliseconds()}, operation...)
		repeated = true
		outcome, err = writeScript.Run(ctx, client, []string{key, w.receipt}, args...).StringSlice()
		return err
	})
	if err == nil {
		w.renewed = start
	}
	switch {
	case err != nil:
		return entry{}, err
	case len(outcome) != 2 || len(outcome[1]) > MaxValueSize:
		return entry{}, errForeignKey
	case outcome[0] == "unknown":
		w.renewed = time.Time{}
		return entry{}, errNoReceipt
	case outcome[0] == "too large":
		return entry{}, errTooLarge
	case outcome[0] == "overflow":
		return entry{}, errOverflow
	case outcome[0] == "not a number":
		return entry{}, errNotANumber
	}
	return entry{[]byte(outcome[1]), outcome[0] == "exists"}, nil
}

func (d *redisDriver) takeWriter() *redisWriter {
	d.mu.Lock()
	defer d.mu.Unlock()
	last := len(d.writers) - 1
	if last < 0 {
		return &redisWriter{receipt: d.prefix + "receipt:" + rand.Text()}
	}
	w := d.writers[last]
	d.writers = d.writers[:last]
	return w
}

func (d *redisDriver) returnWriter(w *redisWriter) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.writers = append(d.writers, w)
}
