# Field names and types of jobset.x-k8s.io/v1alpha2, from the CRD in kubernetes-sigs/jobset (August 2026).
# Only the objects that a manifest of ours opens are listed.
? ''
: required: []
  fields: {apiVersion: string, kind: string, metadata: object, spec: object, status: object}
.spec:
  required: []
  fields: {coordinator: object, failurePolicy: object, managedBy: string, network: object, replicatedJobs: array, startupPolicy: object,
    successPolicy: object, suspend: boolean, ttlSecondsAfterFinished: integer, volumeClaimPolicies: array}
.spec.failurePolicy:
  required: []
  fields: {maxRestarts: integer, restartStrategy: string, rules: array}
.spec.replicatedJobs:
  required: [name, template]
  fields: {dependsOn: array, groupName: string, name: string, replicas: integer, template: object}
.spec.replicatedJobs.template:
  required: []
  fields: {metadata: object, spec: object}
.spec.replicatedJobs.template.spec:
  required: [template]
  fields: {activeDeadlineSeconds: integer, backoffLimit: integer, backoffLimitPerIndex: integer, completionMode: string,
    completions: integer, managedBy: string, manualSelector: boolean, maxFailedIndexes: integer, parallelism: integer,
    podFailurePolicy: object, podReplacementPolicy: string, selector: object, successPolicy: object, suspend: boolean,
    template: object, ttlSecondsAfterFinished: integer}
.spec.replicatedJobs.template.spec.template:
  required: []
  fields: {metadata: object, spec: object}
.spec.replicatedJobs.template.spec.template.spec:
  required: [containers]
  fields: {activeDeadlineSeconds: integer, affinity: object, automountServiceAccountToken: boolean, containers: array,
    dnsConfig: object, dnsPolicy: string, enableServiceLinks: boolean, ephemeralContainers: array, hostAliases: array,
    hostIPC: boolean, hostNetwork: boolean, hostPID: boolean, hostUsers: boolean, hostname: string, hostnameOverride: string,
    imagePullSecrets: array, initContainers: array, nodeName: string, nodeSelector: object, os: object, overhead: object,
    preemptionPolicy: string, priority: integer, priorityClassName: string, readinessGates: array, resourceClaims: array,
    resources: object, restartPolicy: string, runtimeClassName: string, schedulerName: string, schedulingGates: array,
    schedulingGroup: object, securityContext: object, serviceAccount: string, serviceAccountName: string, setHostnameAsFQDN: boolean,
    shareProcessNamespace: boolean, subdomain: string, terminationGracePeriodSeconds: integer, tolerations: array, topologySpreadConstraints: array,
    volumes: array}
.spec.replicatedJobs.template.spec.template.spec.containers:
  required: [name]
  fields: {args: array, command: array, env: array, envFrom: array, image: string, imagePullPolicy: string, lifecycle: object,
    livenessProbe: object, name: string, ports: array, readinessProbe: object, resizePolicy: array, resources: object,
    restartPolicy: string, restartPolicyRules: array, securityContext: object, startupProbe: object, stdin: boolean, stdinOnce: boolean,
    terminationMessagePath: string, terminationMessagePolicy: string, tty: boolean, volumeDevices: array, volumeMounts: array,
    workingDir: string}
.spec.replicatedJobs.template.spec.template.spec.containers.envFrom:
  required: []
  fields: {configMapRef: object, prefix: string, secretRef: object}
.spec.replicatedJobs.template.spec.template.spec.containers.envFrom.secretRef:
  required: []
  fields: {name: string, optional: boolean}
.spec.replicatedJobs.template.spec.template.spec.containers.resources:
  required: []
  fields: {claims: array, limits: object, requests: object}
.spec.replicatedJobs.template.spec.template.spec.containers.securityContext:
  required: []
  fields: {allowPrivilegeEscalation: boolean, appArmorProfile: object, capabilities: object, privileged: boolean, procMount: string,
    readOnlyRootFilesystem: boolean, runAsGroup: integer, runAsNonRoot: boolean, runAsUser: integer, seLinuxOptions: object,
    seccompProfile: object, windowsOptions: object}
.spec.replicatedJobs.template.spec.template.spec.containers.volumeMounts:
  required: [mountPath, name]
  fields: {mountPath: string, mountPropagation: string, name: string, readOnly: boolean, recursiveReadOnly: string, subPath: string,
    subPathExpr: string}
.spec.replicatedJobs.template.spec.template.spec.volumes:
  required: [name]
  fields: {awsElasticBlockStore: object, azureDisk: object, azureFile: object, cephfs: object, cinder: object, configMap: object,
    csi: object, downwardAPI: object, emptyDir: object, ephemeral: object, fc: object, flexVolume: object, flocker: object,
    gcePersistentDisk: object, gitRepo: object, glusterfs: object, hostPath: object, image: object, iscsi: object, name: string,
    nfs: object, persistentVolumeClaim: object, photonPersistentDisk: object, portworxVolume: object, projected: object,
    quobyte: object, rbd: object, scaleIO: object, secret: object, storageos: object, vsphereVolume: object}
.spec.replicatedJobs.template.spec.template.spec.volumes.persistentVolumeClaim:
  required: [claimName]
  fields: {claimName: string, readOnly: boolean}
