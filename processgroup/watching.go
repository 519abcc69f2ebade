package processgroup

import (
	"context"
	"sync"
)

// watching calls body, and watch beside it. Watch returns nil once body has, or else the news that ends body's context.
func watching(ctx context.Context, body, watch func(context.Context) error) (err, news error) {
	ctx, stop := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if news = watch(ctx); news != nil {
			stop()
		}
	})
	err = body(ctx)
	stop()
	watcher.Wait()
	return err, news
}
