// A worker that only dials in. It holds a lease, and runs each task that it is given.
package main

import (
	"cmp"
	"context"
	"flag"
	"log"
	"os"
	"strings"
	"sync"
	"time"

	pb "example.com/hailwire/gen/hailwire/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

func main() {
	flag.Parse()
	target := strings.TrimPrefix(cmp.Or(os.Getenv("HAILWIRE_URL"), "127.0.0.1:5201"), "grpc://")
	conn, err := grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	ctx := metadata.AppendToOutgoingContext(context.Background(), "x-api-key", os.Getenv("HAILWIRE_KEY"))
	for ; ; time.Sleep(time.Second) {
		log.Print(work(ctx, conn))
	}
}

// work runs tasks under one lease. When it returns, its claims go back to the server.
func work(ctx context.Context, conn *grpc.ClientConn) error {
	ctx, quit := context.WithCancelCause(ctx)
	defer quit(nil)
	registry, worker := pb.NewRegistryServiceClient(conn), pb.NewWorkerServiceClient(conn)
	lease, err := registry.RegisterAgent(ctx, &pb.RegisterAgentRequest{Card: card})
	if err != nil {
		return err
	}
	log.Print("registered")
	go func() { quit(renew(ctx, registry, lease)) }()
	claims, err := worker.ClaimTasks(ctx, &pb.ClaimTasksRequest{LeaseId: lease.LeaseId})
	if err != nil {
		return err
	}
	var runs sync.Map
	for {
		news, err := claims.Recv()
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		for _, notice := range news.Notices {
			if claim := notice.GetClaim(); claim != nil {
				started := newRun(ctx, worker, notice.ClaimId, claim)
				runs.Store(notice.ClaimId, started)
				go func() {
					defer runs.Delete(notice.ClaimId)
					// ABORTED says that the claim has ended. After any other fault it must be given up.
					if err := started.execute(ship); err != nil && status.Code(err) != codes.Aborted {
						quit(err)
					}
				}()
			} else if found, ok := runs.Load(notice.ClaimId); ok {
				found.(*run).hear(notice)
			}
		}
	}
}

func renew(ctx context.Context, registry pb.RegistryServiceClient, lease *pb.RegisterAgentResponse) (err error) {
	for err == nil {
		time.Sleep(time.Duration(lease.LeaseMs) * time.Millisecond / 3)
		_, err = registry.RenewLease(ctx, &pb.RenewLeaseRequest{LeaseId: lease.LeaseId})
	}
	return err
}
