package main

import (
	"encoding/binary"

	pb "example.com/hailwire/gen/hailwire/v1"
	"golang.org/x/crypto/nacl/box"
	"google.golang.org/protobuf/proto"
)

const toDialler, fromDialler = 0, 1

// sealHandshake makes the dialler's first packet (BUS-4).
func sealHandshake(hello *pb.Handshake, public []byte, nonce [24]byte, shared *[32]byte) *pb.Packet {
	sealed := box.SealAfterPrecomputation(nonce[:], encode(hello), &nonce, shared)
	return &pb.Packet{Link: hello.Link, Sealed: sealed, PublicKey: public}
}

func openHandshake(packet *pb.Packet, shared *[32]byte) (*pb.Handshake, bool) {
	hello, sealed := new(pb.Handshake), packet.Sealed
	return hello, len(sealed) >= 24 && open(hello, sealed[24:], (*[24]byte)(sealed), shared)
}

// sealSegment makes each of its later ones (BUS-5).
func sealSegment(segment *pb.Segment, link []byte, sequence uint64, shared *[32]byte) *pb.Packet {
	sealed := box.SealAfterPrecomputation(nil, encode(segment), nonceOf(fromDialler, sequence), shared)
	return &pb.Packet{Link: link, Sequence: sequence, Sealed: sealed}
}

func openSegment(packet *pb.Packet, shared *[32]byte) (*pb.Segment, bool) {
	segment := new(pb.Segment)
	return segment, open(segment, packet.Sealed, nonceOf(toDialler, packet.Sequence), shared)
}

func nonceOf(direction byte, sequence uint64) *[24]byte {
	nonce := [24]byte{direction}
	binary.BigEndian.PutUint64(nonce[16:], sequence)
	return &nonce
}

func open(into proto.Message, sealed []byte, nonce *[24]byte, shared *[32]byte) bool {
	plain, ok := box.OpenAfterPrecomputation(nil, sealed, nonce, shared)
	return ok && proto.Unmarshal(plain, into) == nil
}

// encode is for the link's own messages, which always have a wire form.
func encode(message proto.Message) []byte {
	data, err := proto.Marshal(message)
	if err != nil {
		panic(err)
	}
	return data
}
