entryPoints:
  api:
    address: ":8080"
    transport:
      lifeCycle: {graceTimeOut: 90s}  # as long as the replicas drain
providers:
  file: {filename: /etc/traefik/replicas.yaml}
ping: {entryPoint: api, manualRouting: true}  # the replicas have a /ping of their own
global: {checkNewVersion: false, sendAnonymousUsage: false}
log: {level: WARN}
