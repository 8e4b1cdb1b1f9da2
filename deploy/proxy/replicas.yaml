http:
  routers:
    api: {rule: "PathPrefix(`/`)", service: replicas, middlewares: [retry]}
    proxy-health: {rule: "Path(`/proxy-health`)", service: ping@internal}

  middlewares:
    # Only a request that reached no replica is sent again, so nothing is generated twice. A dead replica looks idle and
    # draws the next attempt too, so the attempts must outlast the health check's interval.
    retry:
      retry: {attempts: 12, initialInterval: 500ms}

  services:
    replicas:
      loadBalancer:
        servers:
          - url: http://replica-1:80
          - url: http://replica-2:80
        strategy: p2c  # the one with fewer open requests, since their lengths differ so much
        healthCheck: {path: /health, interval: 2s, timeout: 10s}
        responseForwarding: {flushInterval: -1ms}  # each token at once
        serversTransport: replicas

  serversTransports:
    replicas:
      # A replica closes an idle connection after 75 seconds, and the proxy must be first.
      forwardingTimeouts: {dialTimeout: 3s, idleConnTimeout: 60s}
