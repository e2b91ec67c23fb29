apiVersion: v2
name: hailwire
description: Hailwire servers, on a PostgreSQL and a broker that you already run.
version: 0.1.0
