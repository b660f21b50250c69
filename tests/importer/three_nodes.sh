#!/bin/bash
#SBATCH --job-name=llama-full
#SBATCH -p large  # the H100 nodes
#SBATCH --nodes=3 --ntasks-per-node=1
#SBATCH --cpus-per-task=12
#SBATCH --mem=2000G
#SBATCH --gres=gpu:H100:8
#SBATCH --time=2-00:00:00
#SBATCH --mail-type END
#SBATCH --exclusive

export GPUS_PER_NODE=8
export NCCL_DEBUG=INFO HF_TOKEN=not-for-files
HEAD=$(touch executed)
DATA=corpus
module load cuda/12.4

srun --jobid "$SLURM_JOBID" bash -c 'source ~/conda/etc/profile.d/conda.sh && conda activate tuning
export WANDB_PROJECT=<project> WANDB_ENTITY=lab WANDB_NAME="first try" WANDB__SERVICE_WAIT=300
python -m torch.distributed.run --nproc_per_node $GPUS_PER_NODE --nnodes $SLURM_NNODES \
    --rdzv_backend c10d --rdzv_endpoint node7:9901 \
    src/train_bash.py --deepspeed zero3.json \
    --stage sft --do_train --model_name_or_path <model> \
    --dataset notes --dataset_dir '"${DATA}"' --train_size 1000 --template llama2 \
    --finetuning_type full --output_dir "saved/full run" \
    --per_device_train_batch_size 2 --per_device_eval_batch_size 2 \
    --gradient_accumulation_steps <accumulation> --gradient_checkpointing True \
    --lr_scheduler_type cosine --evaluation_strategy steps --save_strategy steps --save_steps 50 \
    --logging_steps 1 --save_total_limit 2 --preprocessing_num_workers 16 \
    --learning_rate <lr> --weight_decay 0.1 --warmup_ratio 0.03 --num_train_epochs 2 \
    --plot_loss --bf16 --cutoff_len 128 --flash_attn --report_to wandb --seed 7 2>&1 | tee out.log'
