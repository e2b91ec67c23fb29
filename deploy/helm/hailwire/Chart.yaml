apiVersion: v2
name: hailwire
description: A Hailwire server, on a PostgreSQL and a broker that you already run.
version: 0.1.0
