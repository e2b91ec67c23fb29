// The task itself. Files in the working directory stand for the bank and the warehouse.

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	pb "example.com/hailwire/gen/hailwire/v1"
)

var packing = flag.Duration("packing", 10*time.Second, "how long it takes to pack a parcel")

var card = &pb.AgentCard{
	Name:        "shipping",
	Description: "Takes payments and packs parcels.",
	Handlers:    []*pb.TaskHandler{{Name: "ship", Description: "Take a payment, then pack the item."}},
}

// ship runs from the top on every claim, so all that it does to the world is inside steps.
func ship(r *run, item string) (string, error) {
	id := r.claim.Task.Id
	payment, err := r.step("pay", pb.Effect_EFFECT_UNSAFE, id, pay)
	if err != nil {
		return "", err
	}
	label := fmt.Sprintf("%s, %s", item, payment)
	return r.step("pack", pb.Effect_EFFECT_IDEMPOTENT, label, func(ctx context.Context, label string) (string, error) {
		select {
		case <-time.After(*packing):
			return "Packed " + label, os.WriteFile("parcel-"+id+".log", []byte(label), 0o644)
		case <-ctx.Done():
			return "", ctx.Err()
		}
	})
}

func pay(_ context.Context, id string) (string, error) {
	bank, err := os.OpenFile("payments.log", os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	if err != nil {
		return "", err
	}
	_, err = fmt.Fprintln(bank, "paid", id)
	return "payment " + id, errors.Join(err, bank.Close())
}
