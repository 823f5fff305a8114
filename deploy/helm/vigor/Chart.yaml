apiVersion: v2
name: vigor
description: The allocator, verifier, engines and trainer of vigor-rl.
type: application
version: 0.1.0
appVersion: "0.1.0"
