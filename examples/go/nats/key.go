package main

import (
	"crypto/ed25519"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"

	"filippo.io/edwards25519"
	"golang.org/x/crypto/nacl/box"
)

// key is what a key string holds (KEY-2).
type key struct {
	seed           []byte
	public, server ed25519.PublicKey
}

func parseKey(text string) (key, error) {
	encoded, hasPrefix := strings.CutPrefix(text, "hw_")
	raw, err := base64.RawURLEncoding.DecodeString(encoded)
	if !hasPrefix || err != nil || len(raw) != 64 {
		return key{}, errors.New("HAILWIRE_KEY must be hw_ and 86 characters")
	}
	public := ed25519.NewKeyFromSeed(raw[:32]).Public().(ed25519.PublicKey)
	return key{raw[:32], public, raw[32:]}, nil
}

// address is where a process listens (BUS-1). The server's well-known suffix is all zeros.
func address(public ed25519.PublicKey, suffix [8]byte) string {
	digest := sha256.Sum256(public)
	return fmt.Sprintf("%x.%x", digest[:8], suffix)
}

// curvePrivate and curvePublic convert an Ed25519 key for use in a box (BUS-3).
func curvePrivate(seed []byte) *[32]byte {
	hash := sha512.Sum512(seed)
	hash[0] &= 248
	hash[31] = hash[31]&127 | 64
	return (*[32]byte)(hash[:32])
}

func curvePublic(public ed25519.PublicKey) (*[32]byte, error) {
	point, err := new(edwards25519.Point).SetBytes(public)
	if err != nil {
		return nil, fmt.Errorf("the key is damaged: %w", err)
	}
	return (*[32]byte)(point.BytesMontgomery()), nil
}

func sharedKey(public, private *[32]byte) *[32]byte {
	shared := new([32]byte)
	box.Precompute(shared, public, private)
	return shared
}
